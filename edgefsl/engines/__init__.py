"""The engine protocol, its registry, the ONNX Runtime and TensorRT engines, and their verification."""
