"""The GPU engine: building, caching and running TensorRT engines, with one code path for 8.6 to 11."""
