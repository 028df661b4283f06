"""INT8 calibration: activation ranges, Q/DQ insertion for TensorRT, and the accuracy check on the result."""
