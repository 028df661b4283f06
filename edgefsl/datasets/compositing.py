"""Synthetic scenes: one image under a random perspective, background and lighting."""

import cv2
import numpy as np

_UNIT_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)


def composite_object(foreground: np.ndarray, background: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Blend the square `foreground`, under a random homography, over `background`. Returns (size, size, 3)."""
    scale, angle = np.exp(rng.uniform(-0.8, 0.25)), rng.normal(0, 0.25)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = scale * (_UNIT_CORNERS + rng.normal(0, 0.1, (4, 2))) @ rotation + rng.normal(0, 0.16, 2)
    foreground_size = len(foreground)
    homography = cv2.getPerspectiveTransform(
        (_UNIT_CORNERS + 1) * foreground_size / 2, (corners.astype(np.float32) + 1) * size / 2
    )
    cubed_offsets = np.abs(np.linspace(-1, 1, foreground_size, dtype=np.float32)) ** 3
    mask = np.clip(8 * (1 - cubed_offsets - cubed_offsets[:, None]), 0, 1)  # a superellipse with a soft edge
    warped, alpha = (cv2.warpPerspective(layer, homography, (size, size)) for layer in (foreground, mask))
    return cv2.blendLinear(warped, cv2.resize(background, (size, size)), alpha, 1 - alpha)


def randomize_lighting(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random exposure, gamma, white balance, illumination gradient, blur and noise to a BGR uint8 `image`."""
    temperature, tint = rng.normal(0, (0.1, 0.03))
    gain = np.exp(rng.normal(-0.1, 0.3) + np.array([temperature, tint, -temperature]))
    curves = 255 * np.linspace(0, 1, 256)[None, :, None] ** np.exp(rng.normal(0, 0.2)) * gain
    illumination = np.exp(rng.normal(0, 0.15, (3, 3, 1))).repeat(3, axis=2).astype(np.float32)
    pixels: np.ndarray = cv2.LUT(image, curves.astype(np.float32)) * cv2.resize(illumination, image.shape[1::-1])
    pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.1, 1.2))
    pixels = pixels + rng.exponential(1.5) * rng.standard_normal((*image.shape[:2], 1), np.float32)
    return pixels.clip(0, 255).astype(np.uint8)
