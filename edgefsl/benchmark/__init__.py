"""Reports of accuracy and latency."""
