"""Test-time augmentations. Each shot is embedded in all of them, so that the matcher learns to ignore them."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from edgefsl.imaging.preprocessing import resize_to_square

AUGMENTATIONS_VERSION = 2  # part of the key of stored embeddings: increment it if an augmentation or resizing changes


@dataclass(frozen=True)
class Augmentation:
    zoom: float = 1
    squeeze: tuple[float, float] = (1, 1)  # factors on the width and height, which approximate an oblique view
    rotation_degrees: float = 0
    shift: tuple[float, float] = (0, 0)  # fractions of the width and height
    blur: float = 0  # Gaussian sigma, as a fraction of the side
    gain: tuple[float, float, float] = (1, 1, 1)  # blue, green, red
    gamma: float = 1
    noise: float = 0  # standard deviation, in gray levels

    def render_image(self, pixels: np.ndarray, size: int) -> np.ndarray:
        """Return (size, size, 3) from `pixels`, which is the shot resized to a square of side `zoom * size`."""
        side = len(pixels)
        if side != size or self.rotation_degrees or any(self.shift) or self.squeeze != (1, 1):
            linear = np.diag(self.squeeze) @ cv2.getRotationMatrix2D((0, 0), self.rotation_degrees, 1)[:, :2]
            offset = (size - 1) / 2 + size * np.array(self.shift) - linear.sum(axis=1) * (side - 1) / 2
            pixels = cv2.warpAffine(pixels, np.c_[linear, offset], (size, size), borderMode=cv2.BORDER_REPLICATE)
        if self.blur:
            pixels = cv2.GaussianBlur(pixels, (0, 0), self.blur * size)
        if self.gain != (1, 1, 1) or self.gamma != 1:
            curves = 255 * np.linspace(0, 1, 256)[None, :, None] ** self.gamma * np.array(self.gain)
            pixels = cv2.LUT(pixels, curves.clip(0, 255).astype(np.uint8))
        if self.noise:
            pixels = cv2.addWeighted(pixels, 1, _generate_noise(size), self.noise / 32, -4 * self.noise)
        return pixels


@cache
def _generate_noise(size: int) -> np.ndarray:
    return np.random.default_rng(0).normal(128, 32, (size, size, 3)).clip(0, 255).round().astype(np.uint8)


# There is no flip: a left-hand and a right-hand part may be different classes.
AUGMENTATIONS = (
    Augmentation(),  # the identity comes first: it is the only one applied to a query
    Augmentation(rotation_degrees=30),
    Augmentation(rotation_degrees=-30),
    Augmentation(zoom=1.7),
    Augmentation(zoom=1.35, shift=(0.16, 0.12), gain=(0.85, 1, 1.15), gamma=1.25),
    Augmentation(zoom=1.35, shift=(-0.16, -0.12), gain=(1.35, 1.35, 1.35)),
    Augmentation(zoom=0.75, shift=(-0.25, 0.05), gain=(1.15, 1, 0.85), gamma=0.75),
    Augmentation(shift=(0.25, 0.05), blur=1 / 224, gain=(0.6, 0.6, 0.6), noise=5),
    Augmentation(squeeze=(0.65, 1)),
    Augmentation(squeeze=(1, 0.7)),
)


def render_augmentations(image: np.ndarray, size: int) -> np.ndarray:
    """Return every augmentation of `image`: (augmentations, size, size, 3)."""
    zooms = {augmentation.zoom for augmentation in AUGMENTATIONS}
    resized = {zoom: resize_to_square(image, round(size * zoom)) for zoom in zooms}
    return np.stack([augmentation.render_image(resized[augmentation.zoom], size) for augmentation in AUGMENTATIONS])
