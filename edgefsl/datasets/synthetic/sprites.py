"""Random objects. A sprite is a BGRA uint8 image, not premultiplied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edgefsl.datasets.synthetic.textures import fill_photo_patch, sample_color, sample_log_uniform, sample_texture

SPRITE_SIZE = 160
_CENTER = SPRITE_SIZE // 2
_BORDER = 3  # transparent pixels that keep the edge's color, so that warping leaves no dark outline
_OPAQUE = (255,)


@dataclass(frozen=True)
class Assets:
    cutouts: Sequence[np.ndarray]  # BGRA, at most SPRITE_SIZE on a side
    photos: Sequence[np.ndarray]


def create_cutout(assets: Assets, rng: np.random.Generator) -> np.ndarray:
    """A cutout, desaturated and textured, since rendered objects are smoother and more colorful than real ones."""
    cutout = assets.cutouts[int(rng.integers(len(assets.cutouts)))]
    colors = np.ascontiguousarray(cutout[..., rng.permutation(3) if rng.random() < 0.4 else slice(3)])
    saturation, gain = rng.uniform(0, 1.3), rng.choice([1, rng.uniform(0.15, 1)])
    colors = cv2.transform(colors, gain * (min(saturation, 1) * np.eye(3) + (1 - min(saturation, 1)) / 3))
    if rng.random() < 0.6:
        texture = cv2.resize(sample_texture(assets.photos, SPRITE_SIZE, rng, for_object=True), colors.shape[1::-1])
        amount = rng.uniform(0.2, 0.9)
        colors = cv2.addWeighted(colors, 1 - amount / 2, texture, amount, -64 * amount)
    return np.dstack([colors, cutout[..., 3]])


def create_blob(assets: Assets, rng: np.random.Generator) -> np.ndarray:
    """A round or lumpy solid, such as a fruit or a stone, or a polygon."""
    is_polygon = rng.random() < 0.25
    angles = np.linspace(0, 2 * np.pi, rng.integers(3, 9) if is_polygon else 96, endpoint=False)
    orders = np.arange(2, 24)[:, None]
    amplitudes = rng.normal(0, sample_log_uniform(rng, 0.03, 0.5), orders.shape) / orders ** rng.uniform(1, 2)
    radii = np.exp((amplitudes * np.cos(orders * angles + rng.uniform(0, 2 * np.pi, orders.shape))).sum(axis=0))
    points = np.column_stack([np.cos(angles), np.sin(angles) * rng.uniform(0.5, 1)]) * radii[:, None] / radii.max()
    mask = _create_mask()
    cv2.fillPoly(mask, [np.int32(_CENTER + points * (_CENTER - 3))], _OPAQUE, cv2.LINE_AA)
    return _shade_solid(sample_texture(assets.photos, SPRITE_SIZE, rng, for_object=True), mask, rng)


def create_silhouette(assets: Assets, rng: np.random.Generator) -> np.ndarray:
    """A cutout's outline in another material."""
    mask = assets.cutouts[int(rng.integers(len(assets.cutouts)))][..., 3]
    mask = cv2.copyMakeBorder(mask, 2, 2, 2, 2, cv2.BORDER_CONSTANT)
    texture = cv2.resize(sample_texture(assets.photos, SPRITE_SIZE, rng, for_object=True), mask.shape[::-1])
    return _shade_solid(texture, mask, rng)


def create_panel(assets: Assets, rng: np.random.Generator) -> np.ndarray:
    """A printed rectangle, such as a package, a label or a circuit board. What is printed on it is no object."""
    is_photo = rng.random() < 0.4
    face = (
        fill_photo_patch(assets.photos, SPRITE_SIZE, rng, 0.4, 1)
        if is_photo
        else sample_texture(assets.photos, SPRITE_SIZE, rng, for_object=True)
    )
    face = face[: rng.integers(SPRITE_SIZE // 3, SPRITE_SIZE)].copy()
    for _ in range(0 if is_photo else rng.integers(5)):
        side = round(sample_log_uniform(rng, 6, 0.8 * len(face)))
        mark = cv2.resize(create_cutout(assets, rng), (side, side), interpolation=cv2.INTER_AREA)
        colors = mark[..., :3] if rng.random() < 0.5 else np.array(sample_color(rng), np.uint8)
        is_inked = mark[..., 3:] > rng.choice([-1, 127, 127])
        for _ in range(rng.integers(1, 2 + 100 // side)):
            top, left = (rng.integers(length - side + 1) for length in face.shape[:2])
            np.copyto(face[top : top + side, left : left + side], colors, where=is_inked)
    if rng.random() < 0.5:
        cv2.rectangle(face, (0, 0), face.shape[1::-1], sample_color(rng), int(rng.integers(2, 30)))
    return cv2.cvtColor(face, cv2.COLOR_BGR2BGRA)


def create_turned_part(assets: Assets, rng: np.random.Generator) -> np.ndarray:
    """A solid of revolution seen from the side: a screw, a pin, a pen or a bottle. Most are thin."""
    max_radius = sample_log_uniform(rng, 3, 36)
    section_count = rng.integers(2, 7)
    positions = np.arange(SPRITE_SIZE)
    sections = np.searchsorted(np.sort(rng.uniform(0, SPRITE_SIZE, section_count - 1)), positions)
    radii = rng.uniform(0.35, 1, section_count)[sections] * max_radius
    if rng.random() < 0.5:  # a shaft with a head
        radii = np.where(positions < rng.uniform(5, 25), max_radius * 1.5, max_radius * rng.uniform(0.45, 0.9))
    radii = cv2.blur(radii[None], (int(rng.choice([1, 5, 21])), 1))[0] * np.minimum(
        1, (SPRITE_SIZE - positions) / sample_log_uniform(rng, 1, 40)
    )
    thread = np.sin(positions * rng.uniform(0.6, 2)) * (positions > rng.uniform(10, 300))
    radii = np.maximum(radii * (1 + 0.15 * thread), 1)
    across = (np.arange(-56, 57)[:, None] / radii).astype(np.float32)  # -1 to 1 inside the part
    highlight = np.exp(-np.square((across - rng.uniform(-0.6, 0.6)) / rng.uniform(0.15, 0.6)))
    highlight *= np.interp(positions, np.linspace(0, SPRITE_SIZE, 6), rng.uniform(0, rng.uniform(50, 280), 6))
    colors = np.array([sample_color(rng) for _ in range(section_count)])[sections * (rng.random() < 0.35)]
    shading = (1 - 0.6 * np.minimum(np.square(across), 1)) * (1 + 0.3 * thread)
    pixels = np.dstack([colors * shading[..., None] + highlight[..., None], 255 * ((1 - np.abs(across)) * radii + 0.5)])
    return pixels.clip(0, 255).astype(np.uint8)


def create_wire_part(assets: Assets, rng: np.random.Generator) -> np.ndarray:
    """A ring, a nut or a bent wire, through which the surface is visible."""
    mask = _create_mask()
    if rng.random() < 0.6:
        outline = cv2.ellipse2Poly((_CENTER, _CENTER), (_CENTER - 3, _CENTER - 3), 0, 0, 360, int(rng.choice([5, 60])))
        cv2.fillPoly(mask, [np.array(outline)], _OPAQUE, cv2.LINE_AA)
        cv2.circle(mask, (_CENTER, _CENTER), int(rng.integers(15, 64)), (0,), cv2.FILLED, cv2.LINE_AA)
    else:
        points = rng.integers(12, SPRITE_SIZE - 12, (rng.integers(3, 6), 2), np.int32)
        cv2.polylines(mask, [points], False, _OPAQUE, int(rng.integers(5, 22)), cv2.LINE_AA)
    return _shade_solid(sample_texture(assets.photos, SPRITE_SIZE, rng, for_object=True), mask, rng)


def create_assembly(assets: Assets, rng: np.random.Generator) -> np.ndarray:
    """A body with smaller parts along one axis, such as a stem, a cap or a handle. Together they are one object."""
    assembly, has_one_material = np.zeros((2 * SPRITE_SIZE, SPRITE_SIZE, 4), np.uint8), rng.random() < 0.4
    bottom, width = len(assembly), SPRITE_SIZE
    part = create_blob(assets, rng)
    for index in range(rng.integers(2, 4)):
        if index and not has_one_material:
            part = [create_blob, create_silhouette, create_turned_part][rng.integers(3)](assets, rng)
        height = min(
            bottom, round(rng.uniform(0.25, 0.6) * SPRITE_SIZE if index else rng.uniform(0.7, 1) * SPRITE_SIZE)
        )
        resized = cv2.resize(_crop_to_alpha(np.rot90(part)), (width, height), interpolation=cv2.INTER_AREA)
        left = (SPRITE_SIZE - width) // 2
        np.copyto(assembly[bottom - height : bottom, left : left + width], resized, where=resized[..., 3:] > 127)
        bottom, width = bottom - round(0.8 * height), round(rng.uniform(0.15, 0.75) * SPRITE_SIZE)
    return assembly


SPRITE_PROBABILITIES: dict[Callable[[Assets, np.random.Generator], np.ndarray], float] = {
    create_cutout: 0.27,
    create_blob: 0.12,
    create_silhouette: 0.08,
    create_panel: 0.17,
    create_turned_part: 0.19,
    create_wire_part: 0.06,
    create_assembly: 0.11,
}


def sample_sprites(assets: Assets, count: int, rng: np.random.Generator, is_one_kind: bool) -> list[np.ndarray]:
    """Return `count` sprites, each cropped to its opaque pixels."""
    kinds = rng.choice(len(SPRITE_PROBABILITIES), count, p=list(SPRITE_PROBABILITIES.values()))
    sprites = []
    for kind in kinds[:1].repeat(count) if is_one_kind else kinds:
        sprite = _crop_to_alpha(list(SPRITE_PROBABILITIES)[kind](assets, rng))
        sprite = cv2.copyMakeBorder(sprite, _BORDER, _BORDER, _BORDER, _BORDER, cv2.BORDER_REPLICATE)
        cv2.insertChannel(np.pad(sprite[_BORDER:-_BORDER, _BORDER:-_BORDER, 3], _BORDER), sprite, 3)
        sprites.append(sprite)
    return sprites


def _crop_to_alpha(sprite: np.ndarray) -> np.ndarray:
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(sprite[..., 3]))
    return np.ascontiguousarray(sprite[top : top + height, left : left + width])


def _create_mask() -> np.ndarray:
    return np.zeros((SPRITE_SIZE, SPRITE_SIZE), np.uint8)


def _shade_solid(texture: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Light `texture` as a solid whose height rises from the outline of `mask`, with a specular highlight."""
    distances = cv2.distanceTransform(mask, cv2.DIST_L2, 3)
    heights = cv2.blur(np.sqrt(distances * np.maximum(2 * distances.max() - distances, 0)), (7, 7))
    x_slope, y_slope = (cv2.Sobel(heights, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    light_x, light_y = rng.normal(0, 0.6, 2).tolist()
    norms = np.sqrt((1 + x_slope * x_slope + y_slope * y_slope) * (1 + light_x**2 + light_y**2))
    cosines = np.maximum((1 + light_x * x_slope + light_y * y_slope) / norms, 0)
    relief, gloss = rng.uniform(0.1, 0.8), float(rng.choice([0, 60, 200]))
    highlight = gloss * np.exp((cosines - 1) * sample_log_uniform(rng, 8, 100))
    pixels = texture * (1.1 - relief + relief * cosines)[..., None] + highlight[..., None]
    return np.dstack([cv2.convertScaleAbs(pixels), mask])
