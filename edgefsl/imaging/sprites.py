"""Drawings of objects on a table, for the demo and for benchmarks that need frames with a known object count."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from edgefsl.imaging.geometry import Box

SPRITE_SIZE = 200  # pixels
SCENE_SIZE = 640, 480  # width and height, in pixels
_GRID_SHAPE = 5, 6  # rows and columns; a scene has at most one sprite per cell
MAX_SCENE_OBJECT_COUNT = math.prod(_GRID_SHAPE)

Painter = Callable[[np.ndarray], None]  # draws on a transparent BGRA square of SPRITE_SIZE pixels


def _compute_star_vertices(point_count: int, radii: tuple[int, ...]) -> np.ndarray:
    angles = np.linspace(0, 2 * math.pi, point_count * len(radii), endpoint=False)
    return (100 + np.tile(radii, point_count)[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)).astype(np.int32)


def draw_gear(canvas: np.ndarray) -> None:
    cv2.fillPoly(canvas, [_compute_star_vertices(12, (92, 92, 72, 72))], (30, 150, 220, 255), cv2.LINE_AA)
    cv2.circle(canvas, (100, 100), 58, (15, 100, 160, 255), 4, cv2.LINE_AA)
    for x, y in _compute_star_vertices(5, (38,)).tolist():
        cv2.circle(canvas, (x, y), 11, (0, 0, 0, 0), -1, cv2.LINE_AA)
    cv2.circle(canvas, (100, 100), 14, (40, 40, 40, 255), -1, cv2.LINE_AA)


def draw_board(canvas: np.ndarray) -> None:
    cv2.rectangle(canvas, (15, 40), (185, 160), (50, 120, 20, 255), -1)
    for x in range(25, 180, 12):
        cv2.line(canvas, (x, 150), (60 + x // 3, 100), (120, 200, 110, 255), 1, cv2.LINE_AA)
        cv2.rectangle(canvas, (x, 146), (x + 6, 158), (60, 190, 230, 255), -1)
    cv2.rectangle(canvas, (65, 65), (120, 115), (25, 25, 25, 255), -1)
    cv2.rectangle(canvas, (145, 52), (185, 88), (190, 190, 190, 255), -1)


def draw_mug(canvas: np.ndarray) -> None:
    cv2.ellipse(canvas, (140, 100), (38, 36), 0, -100, 100, (170, 70, 40, 255), 13, cv2.LINE_AA)
    cv2.rectangle(canvas, (35, 45), (140, 155), (190, 90, 50, 255), -1)
    cv2.ellipse(canvas, (87, 155), (52, 13), 0, 0, 360, (190, 90, 50, 255), -1, cv2.LINE_AA)
    cv2.ellipse(canvas, (87, 45), (52, 13), 0, 0, 360, (235, 225, 220, 255), -1, cv2.LINE_AA)


PAINTERS: dict[str, Painter] = {"gear": draw_gear, "circuit board": draw_board, "mug": draw_mug}


def render_sprite(draw_sprite: Painter) -> np.ndarray:
    sprite = np.zeros((SPRITE_SIZE, SPRITE_SIZE, 4), np.uint8)
    draw_sprite(sprite)
    return sprite


def draw_table(size: tuple[int, int]) -> np.ndarray:
    """Return a wooden surface of `size` (width, height), as BGR float32."""
    texture = cv2.resize(np.random.default_rng(0).normal(0, 7, (60, 5)), size, interpolation=cv2.INTER_CUBIC)
    return (texture[..., None] + (175, 195, 210)).astype(np.float32)


def composite_layer(layer: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the premultiplied BGRA `layer` over `background`, as BGR float32."""
    layer = layer.astype(np.float32)
    return layer[..., :3] + background * (1 - layer[..., 3:] / 255)


def draw_scene(names: Sequence[str], seed: int) -> tuple[np.ndarray, list[tuple[str, Box]]]:
    """Return an image of SCENE_SIZE with a rotated sprite for each of `names` (keys of PAINTERS), and their boxes."""
    rng, scene, objects = np.random.default_rng(seed), draw_table(SCENE_SIZE), []
    cell_width, cell_height = SCENE_SIZE[0] // _GRID_SHAPE[1], SCENE_SIZE[1] // _GRID_SHAPE[0]
    cell_indices = rng.choice(MAX_SCENE_OBJECT_COUNT, len(names), replace=False).tolist()
    for name, cell_index in zip(names, cell_indices, strict=True):
        # Drawn at twice the size and reduced, since warpAffine does not filter when it shrinks.
        center = np.array([SPRITE_SIZE, SPRITE_SIZE]) / 2
        transform = cv2.getRotationMatrix2D(center.tolist(), rng.uniform(-50, 50), rng.uniform(0.7, 0.85))
        transform[:, 2] = transform[:, 2] + ((cell_width, cell_height) - center + rng.uniform(-7, 7, 2))
        layer = cv2.warpAffine(render_sprite(PAINTERS[name]), transform, (2 * cell_width, 2 * cell_height))
        layer = cv2.resize(layer, (cell_width, cell_height), interpolation=cv2.INTER_AREA)
        row, column = divmod(cell_index, _GRID_SHAPE[1])
        left, top = column * cell_width, row * cell_height
        cell = scene[top : top + cell_height, left : left + cell_width]
        cell[:] = composite_layer(layer, cell)
        x, y, width, height = cv2.boundingRect((layer[..., 3] > 127).astype(np.uint8))
        objects.append((name, Box(left + x, top + y, width, height)))
    return cv2.convertScaleAbs(scene), objects
