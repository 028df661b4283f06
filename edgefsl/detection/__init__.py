"""Finding objects in a frame, in NumPy: the last-layer fit, box decoding, suppression and tracking."""
