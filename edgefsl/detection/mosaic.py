"""Mosaics: scenes composed from photos of single objects, so that the refit sees them at many sizes, and in clutter."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edgefsl.imaging.preprocessing import resize_image

MOSAIC_SIZE = 320  # pixels
_OBJECT_SIZES = (22, 30, 40, 55, 55, 75, 75, 100, 100, 130)  # of each mosaic: the square root of a box's area
_MIN_TILE_RATIO = 1.3  # of a tile's side to its box's

BoxedImage = tuple[np.ndarray, np.ndarray]  # an image, and its boxes (N, 4) in pixels


@dataclass(frozen=True)
class _Tile:
    image: np.ndarray
    scale: float
    offset: np.ndarray  # (2,): of the scaled `image`, in the tile
    region: tuple[int, int, int, int]  # left, top, width and height, in the mosaic
    box: list[float]  # of the object, in the mosaic


def compose_mosaics(
    objects: Sequence[tuple[np.ndarray, np.ndarray]], size_range: slice = slice(None)
) -> list[BoxedImage]:
    """Tile `objects`, each an image and one box (4,) in pixels, with their surroundings.

    There is a mosaic for each object size, ascending. Only those in `size_range` are rendered.
    """
    rng, sources = np.random.default_rng(0), itertools.cycle(objects)
    layouts = [_lay_out_tiles(sources, object_size, rng) for object_size in _OBJECT_SIZES] if objects else []
    return [_render_mosaic(tiles) for tiles in layouts[size_range]]


def _lay_out_tiles(
    sources: Iterator[tuple[np.ndarray, np.ndarray]], object_size: int, rng: np.random.Generator
) -> list[_Tile]:
    tiles, top = [], 0
    while top < MOSAIC_SIZE:
        height, left = _extend_last_tile(top, round(object_size * rng.uniform(1.5, 2.5)), 1.5 * object_size), 0
        while left < MOSAIC_SIZE:
            image, box = next(sources)
            scale = min(
                object_size * rng.uniform(0.8, 1.2) / np.sqrt(box[2] * box[3]),
                *(np.array([MOSAIC_SIZE - left, height]) / box[2:] / _MIN_TILE_RATIO),
            )
            width = round(_MIN_TILE_RATIO * scale * box[2] + object_size * rng.uniform(0.05, 0.8))
            width = _extend_last_tile(left, width, _MIN_TILE_RATIO * object_size)
            corner = (np.array([width, height]) - scale * box[2:]) * rng.uniform(0.3, 0.7, 2)  # of the box, in the tile
            mosaic_box = [*(corner + np.array([left, top])), *(scale * box[2:])]
            tiles.append(_Tile(image, scale, corner - scale * box[:2], (left, top, width, height), mosaic_box))
            left += width
        top += height
    return tiles


def _render_mosaic(tiles: list[_Tile]) -> BoxedImage:
    mosaic = np.empty((MOSAIC_SIZE, MOSAIC_SIZE, 3), np.uint8)
    for tile in tiles:
        left, top, width, height = tile.region
        mosaic[top : top + height, left : left + width] = _render_tile(
            tile.image, tile.scale, tile.offset, (width, height)
        )
    return mosaic, np.array([tile.box for tile in tiles])


def _extend_last_tile(start: int, length: int, min_length: float) -> int:
    """Return `length`, or the rest of the mosaic if no tile of `min_length` would fit after it."""
    return MOSAIC_SIZE - start if start + length + min_length > MOSAIC_SIZE else length


def _render_tile(image: np.ndarray, scale: float, offset: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return `image` times `scale`, shifted by `offset` and cut to `size`. Its edge pixels fill the rest."""
    if scale < 1:  # the warp alone would alias
        image, scale = resize_image(image, *(max(1, round(scale * length)) for length in image.shape[1::-1])), 1
    return cv2.warpAffine(image, np.c_[scale * np.eye(2), offset], size, borderMode=cv2.BORDER_REPLICATE)
