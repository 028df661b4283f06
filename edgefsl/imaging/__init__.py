"""Image decoding, video sources, preprocessing, geometry, test-time augmentations and drawing."""
