"""Seeded synthetic images, for verification and benchmarks."""

import cv2
import numpy as np

from edgefsl.imaging.preprocessing import resize_to_square


def generate_synthetic_images(count: int, size: int) -> np.ndarray:
    """Return dead-leaves images, whose edges and spectrum resemble natural images': (count, size, size, 3)."""
    return np.stack([resize_to_square(generate_synthetic_image(seed), size) for seed in range(count)])


def generate_synthetic_image(seed: int, side: int = 256, shape_count: int = 60) -> np.ndarray:
    rng = np.random.default_rng(seed)
    palette = rng.uniform(20, 235, (6, 1)) + rng.normal(0, rng.uniform(5, 35), (6, 3))
    image = np.empty((side, side, 3), np.uint8)
    image[:] = palette[0].clip(0, 255)
    radii = 0.7 * side / np.arange(1, shape_count + 1) ** rng.uniform(0.55, 0.9)
    axes = (radii[:, None] * rng.uniform(0.2, 1, (shape_count, 2)) + 1).astype(int).tolist()
    colors = (palette[rng.integers(6, size=shape_count)] + rng.normal(0, 18, (shape_count, 1))).clip(0, 255).tolist()
    centers, angles = rng.integers(side, size=(shape_count, 2)).tolist(), rng.uniform(0, 180, shape_count).tolist()
    for index in range(shape_count):
        cv2.ellipse(image, centers[index], axes[index], angles[index], 0, 360, colors[index], cv2.FILLED)
        if index == 12:  # the largest shapes are out of focus
            cv2.GaussianBlur(image, (0, 0), rng.uniform(1, 8), dst=image)
    return (image + rng.normal(0, rng.uniform(2, 14), (side, side, 1))).clip(0, 255).astype(np.uint8)
