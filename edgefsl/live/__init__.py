"""Continuous recognition: frame readers, the camera pipeline, debouncing and event sinks."""
