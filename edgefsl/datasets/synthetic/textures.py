"""Random colors and textures, for surfaces and for objects. Every image is BGR uint8."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

Photos = Sequence[np.ndarray]


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_color(rng: np.random.Generator) -> list[float]:
    """Most real surfaces and parts are nearly gray, so saturated colors are the minority."""
    return np.clip(rng.uniform(10, 245) + rng.normal(0, rng.choice([4, 15, 60]), 3), 0, 255).tolist()


def fill_plain(photos: Photos, size: int, rng: np.random.Generator) -> np.ndarray:
    corners = np.clip(sample_color(rng) + rng.normal(0, 10, (2, 2, 1)), 0, 255).astype(np.uint8)
    return cv2.resize(corners, (size, size))


def fill_grain(photos: Photos, size: int, rng: np.random.Generator) -> np.ndarray:
    """Noise at several scales, stretched along one axis: wood, brushed metal, carpet or rubber."""
    stretch, total = rng.choice([1, sample_log_uniform(rng, 2, 40)]), np.zeros((size, size), np.float32)
    for _ in range(3):
        row_count = max(2, round(size / sample_log_uniform(rng, 1.5, 50)))
        noise = rng.standard_normal((row_count, max(2, round(row_count / stretch))), np.float32)
        total += cv2.resize(noise, (size, size)) * sample_log_uniform(rng, 2, 25)
    return cv2.add(fill_plain(photos, size, rng), cv2.cvtColor(total, cv2.COLOR_GRAY2BGR), dtype=cv2.CV_8U)


def fill_photo_patch(
    photos: Photos, size: int, rng: np.random.Generator, min_fraction: float = 0.15, max_fraction: float = 0.6
) -> np.ndarray:
    """A square part of a photo. A small one seldom holds a whole object, which would be unlabeled."""
    photo = photos[int(rng.integers(len(photos)))]
    side = max(1, round(min(photo.shape[:2]) * rng.uniform(min_fraction, max_fraction)))
    top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
    return cv2.resize(photo[top : top + side, left : left + side], (size, size))


def fill_tiled(photos: Photos, size: int, rng: np.random.Generator) -> np.ndarray:
    tile = fill_photo_patch(photos, round(sample_log_uniform(rng, 6, 120)), rng, 0.03, 0.3)
    padding = max(0, size - len(tile))
    border = cv2.BORDER_REFLECT if rng.random() < 0.6 else cv2.BORDER_WRAP
    tiled = cv2.copyMakeBorder(tile, 0, padding, 0, padding, border)[:size, :size]
    contrast = rng.uniform(0.3, 1)
    return cv2.addWeighted(tiled, contrast, fill_plain(photos, size, rng), 1 - contrast, 0)


def fill_pattern(photos: Photos, size: int, rng: np.random.Generator) -> np.ndarray:
    """Stripes, a grid or a checkerboard: a ribbed or mesh belt, tiles or a mat."""
    period = sample_log_uniform(rng, 5, 110)
    kind = rng.integers(3)
    is_on = np.arange(size) % period < period * (0.5 if kind == 2 else rng.uniform(0.05, 0.4))
    mask = [is_on[:, None] & np.ones(size, bool), is_on[:, None] | is_on, is_on[:, None] ^ is_on][kind]
    base, contrast = fill_grain(photos, size, rng), rng.uniform(0.15, 1)
    marked = cv2.addWeighted(base, 1 - contrast, fill_plain(photos, size, rng), contrast, 0)
    return cv2.copyTo(marked, mask.astype(np.uint8), base)


# Each texture's probability as a surface, and as the texture of an object.
TEXTURES: dict[Callable[[Photos, int, np.random.Generator], np.ndarray], tuple[float, float]] = {
    fill_plain: (0.13, 0.25),
    fill_grain: (0.25, 0.15),
    fill_photo_patch: (0.3, 0.5),
    fill_tiled: (0.15, 0.06),
    fill_pattern: (0.17, 0.04),
}


def sample_texture(photos: Photos, size: int, rng: np.random.Generator, for_object: bool = False) -> np.ndarray:
    """Return (size, size, 3)."""
    index = rng.choice(len(TEXTURES), p=[probabilities[for_object] for probabilities in TEXTURES.values()])
    return list(TEXTURES)[index](photos, size, rng)
