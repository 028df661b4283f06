import cv2
import numpy as np
import pillow_heif


def write_noisy_image(path, bgr, size):
    """Write `bgr` at `size` with sensor-like noise, so that any difference in decoding or resizing changes pixels."""
    image = cv2.resize(bgr, size)
    image = cv2.add(image, np.random.default_rng(0).integers(0, 16, image.shape, np.uint8))
    if path.suffix == ".heic":
        pillow_heif.encode("BGR", size, image.tobytes(), path, quality=60, enc_params={"preset": "ultrafast"})
    else:
        cv2.imwrite(str(path), image)
    return path
