"""ONNX inspection, editing, FP16 and INT8 conversion, and the TensorRT lint."""
