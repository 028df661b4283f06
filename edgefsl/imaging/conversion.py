"""Converting a path, a PIL image or an array to a validated BGR array."""

import os

import cv2
import numpy as np
from PIL import Image

from edgefsl.errors import InputError
from edgefsl.imaging.decoding import convert_pil_image, read_image

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray


def convert_to_bgr(image: ImageLike, min_side: int | None = None) -> np.ndarray:
    """Return uint8 (height, width, 3). For `min_side`, see `read_image`."""
    if isinstance(image, np.ndarray):
        return _validate_array(image)
    if isinstance(image, str | os.PathLike):
        return read_image(image, min_side)
    if isinstance(image, Image.Image):
        try:
            return _validate_array(convert_pil_image(image, min_side))
        except (OSError, cv2.error) as error:
            raise InputError(f"the PIL image is empty or damaged ({str(error).strip()}).") from None
    hint = " cv2.imread and VideoCapture.read give None when they fail: check the path or camera."
    raise InputError(
        f"an image must be a path, a PIL image or a BGR uint8 array, not {type(image).__name__}."
        + (hint if image is None else "")
    )


def _validate_array(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8:
        raise InputError(
            f"the array holds {array.dtype}, and an image must be uint8. "
            "Scale it to 0..255, then convert it with .astype('uint8')."
        )
    if array.size and array.ndim == 3 and array.shape[2] == 3:
        return array
    if array.size and array.ndim >= 2 and array.shape[2:] in ((), (1,)):
        return cv2.cvtColor(array, cv2.COLOR_GRAY2BGR)
    raise InputError(
        f"the array has shape {array.shape}, and an image must be (height, width, 3) in BGR order, or (height, width) "
        "for grayscale. Use .transpose(1, 2, 0) on a channels-first array, and [..., :3] to drop a fourth channel."
    )
