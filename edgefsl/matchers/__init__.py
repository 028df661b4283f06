"""Matchers and the open-set score, in NumPy: embeddings in, scores out. Independent of ONNX and of class names."""
