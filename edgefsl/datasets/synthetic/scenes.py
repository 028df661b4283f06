"""Composing sprites and surfaces into scenes. A domain stands for one user: a setting, and the objects in it."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from edgefsl.datasets.compositing import randomize_lighting
from edgefsl.datasets.synthetic.sprites import SPRITE_SIZE, Assets, sample_sprites
from edgefsl.datasets.synthetic.textures import sample_color, sample_log_uniform, sample_texture
from edgefsl.errors import InputError
from edgefsl.imaging.decoding import find_images, read_image
from edgefsl.imaging.preprocessing import resize_to_fit

_MAX_OBJECT_COUNT = 40
_MIN_VISIBLE_FRACTION = 0.45  # an object is not pasted if it would leave less of an earlier one visible
_MIN_BOX_SIDE = 2  # pixels
_MIN_CONTRAST = 18  # mean difference from the surface, in gray levels; a fainter object would be label noise


@dataclass(frozen=True)
class SyntheticScene:
    image: np.ndarray  # (size, size, 3)
    boxes: np.ndarray  # (N, 4), around the visible pixels of each object
    is_target: np.ndarray  # (N,); False for a distractor, which the domain's user would not label


def load_assets(directory: Path) -> Assets:
    """Read `directory`/cutouts, which holds images with an alpha channel, and `directory`/backgrounds."""
    paths = {
        name: find_images(directory / name) if (directory / name).is_dir() else []
        for name in ("cutouts", "backgrounds")
    }
    for name, image_paths in paths.items():
        if not image_paths:
            raise InputError(f"expected images in {directory / name}, and found none. See docs/detection.md.")
    cutouts = []
    for path in paths["cutouts"]:
        cutout = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        if cutout is None or cutout.dtype != np.uint8 or cutout.shape[2:] != (4,) or not cutout[..., 3].any():
            raise InputError(f"expected {path} to be an 8-bit image of an object with an alpha channel.")
        cutouts.append(resize_to_fit(cutout, SPRITE_SIZE, SPRITE_SIZE))
    return Assets(cutouts, [resize_to_fit(read_image(path), 400, 400) for path in paths["backgrounds"]])


class Domain:
    """Its scenes share target objects, their typical size and pose, the light and, usually, the surface."""

    def __init__(self, assets: Assets, size: int, rng: np.random.Generator) -> None:
        self._assets, self._size, self._rng = assets, size, rng
        self._targets = sample_sprites(assets, int(rng.integers(1, 5)), rng, is_one_kind=rng.random() < 0.7)
        self._distractors = sample_sprites(assets, int(rng.choice([0, 2, 4])), rng, is_one_kind=False)
        self._object_size = float(np.clip(rng.lognormal(np.log(66), 0.7), 11, 0.9 * size))  # the longer side
        self._size_spread, self._angle_spread = rng.uniform(0.05, 0.4), rng.choice([0.1, 4, 4])
        self._upright_angle = rng.integers(4) * np.pi / 2 * (rng.random() < 0.5)
        self._object_count = min(
            sample_log_uniform(rng, 0.07, 0.7) * (size / self._object_size) ** 2, _MAX_OBJECT_COUNT
        )
        self._touching_probability = rng.choice([0, 0.3, 0.7])
        self._shadow_offset, self._shadow_strength = rng.normal(0, 0.09, 2), max(0, rng.uniform(-0.2, 0.7))
        self._surface = self._create_surface() if rng.random() < 0.7 else None

    def render_scene(self) -> SyntheticScene:
        rng, size = self._rng, self._size
        image = self._crop_surface(self._create_surface() if self._surface is None else self._surface)
        instances = np.zeros((size, size), np.uint8)  # the number of the object at each pixel, from 1
        areas, is_target, center = [0], [], rng.uniform(0, size, 2)
        target_count = 0 if rng.random() < 0.03 else 1 + rng.poisson(self._object_count)
        distractor_count = rng.integers(1, 5) if self._distractors else 0
        for is_target_sprite in [False] * distractor_count + [True] * target_count:
            sprites = self._targets if is_target_sprite else self._distractors
            length = min(size, self._object_size * rng.lognormal(0, self._size_spread if is_target_sprite else 0.5))
            direction = rng.uniform(0, 2 * np.pi)
            center = center + rng.uniform(0.5, 1) * length * np.array([np.cos(direction), np.sin(direction)])
            if rng.random() >= self._touching_probability or not (center.min() >= 0 and center.max() < size):
                center = size / 2 + rng.uniform(-1, 1, 2) * (size / 2 - length * rng.choice([0, 0.4, 0.4]))
            if area := self._paste_sprite(image, instances, areas, sprites[rng.integers(len(sprites))], center, length):
                areas.append(area)
                is_target.append(is_target_sprite)
        boxes = np.array(
            [cv2.boundingRect((instances == number).view(np.uint8)) for number in range(1, len(areas))], np.float32
        )
        return SyntheticScene(self._simulate_camera(image), boxes.reshape(-1, 4), np.array(is_target, bool))

    def _create_surface(self) -> np.ndarray:
        """A texture, with straight boundaries to other ones (a belt's edge, a wall), seams and specks."""
        rng, side = self._rng, self._size * 5 // 4
        surface = np.ascontiguousarray(sample_texture(self._assets.photos, side, rng))
        if rng.random() < 0.2:  # a dark belt
            surface = cv2.convertScaleAbs(surface, alpha=rng.uniform(25, 70) / max(cv2.mean(surface)[1], 25))
        for _ in range(rng.choice([0, 0, 1, 2])):
            other, boundary = sample_texture(self._assets.photos, side, rng), rng.integers(side // 10, side * 6 // 10)
            surface[:boundary] = other[:boundary]
            surface = np.ascontiguousarray(np.rot90(surface, rng.integers(4)))
        for _ in range(rng.choice([0, 0, 1, 2, 5])):
            start, end = rng.integers(side) + rng.integers(-1, 2, 2) * rng.choice([0, side // 4])
            points = np.array([[0, start], [side, end]])[:, :: rng.choice([1, -1])].tolist()
            cv2.line(surface, *points, sample_color(rng), round(sample_log_uniform(rng, 1, 14)), cv2.LINE_AA)  # type: ignore[call-overload]
        if rng.random() < 0.15:
            surface[tuple(rng.integers(side, size=(2, round(sample_log_uniform(rng, 20, 3000)))))] = sample_color(rng)
        return surface

    def _crop_surface(self, surface: np.ndarray) -> np.ndarray:
        rng, size = self._rng, self._size
        angle = rng.choice([rng.normal(0, 2), rng.uniform(0, 360)], p=[0.65, 0.35])
        transform = cv2.getRotationMatrix2D((len(surface) / 2, len(surface) / 2), angle, rng.uniform(1, 1.3))
        transform[:, 2] = transform[:, 2] - rng.uniform(0, len(surface) - size, 2)
        image = cv2.warpAffine(surface, transform, (size, size), borderMode=cv2.BORDER_REFLECT)
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            image = cv2.multiply(image, self._create_light_patch(), scale=1 / 128)
        return image

    def _create_light_patch(self) -> np.ndarray:
        """Return gains (size, size, 3), of which 128 is neutral: a shadow or a patch of light, without an object."""
        rng = self._rng
        gains, gain = (
            np.full((64, 64), 128, np.uint8),
            rng.uniform(50, 110) if rng.random() < 0.8 else rng.uniform(145, 190),
        )
        axes = [round(sample_log_uniform(rng, 3, 30)) for _ in range(2)]
        outline = cv2.ellipse2Poly(
            rng.integers(64, size=2).tolist(), axes, int(rng.integers(180)), 0, 360, int(rng.choice([10, 10, 90]))
        )
        cv2.fillPoly(gains, [np.array(outline)], (gain,), cv2.LINE_AA)
        blurred = cv2.GaussianBlur(gains, (0, 0), sample_log_uniform(rng, 0.6, 4))
        return cv2.cvtColor(cv2.resize(blurred, (self._size, self._size)), cv2.COLOR_GRAY2BGR)

    def _paste_sprite(
        self,
        image: np.ndarray,
        instances: np.ndarray,
        areas: list[int],
        sprite: np.ndarray,
        center: np.ndarray,
        length: float,
    ) -> int:
        """Draw `sprite` and its shadow on `image` and `instances`. Return its area, or 0 if it was skipped."""
        rng = self._rng
        if length < max(sprite.shape) / 1.5:  # the warp alone would alias
            factor = length / max(sprite.shape)
            sprite = cv2.resize(
                sprite, [max(1, round(side * factor)) for side in sprite.shape[1::-1]], interpolation=cv2.INTER_AREA
            )
        extent = np.array(sprite.shape[1::-1])
        angle = np.degrees(self._upright_angle + rng.normal(0, self._angle_spread))
        linear = cv2.getRotationMatrix2D((0, 0), angle, length / extent.max())[:, :2] @ (
            np.eye(2) + rng.normal(0, 0.09, (2, 2))
        )
        reach = np.abs(linear) @ extent / 2 + 0.3 * length + 2  # with room for the shadow
        (left, top), (right, bottom) = (np.clip(center + sign * reach, 0, len(image)).astype(int) for sign in (-1, 1))
        transform = np.c_[linear, center - (left, top) - linear @ (extent - 1) / 2]
        warped = cv2.warpAffine(sprite, transform, (right - left, bottom - top))
        colors, alpha = cv2.cvtColor(warped, cv2.COLOR_BGRA2BGR), cv2.extractChannel(warped, 3)
        is_opaque, numbers = alpha > 110, instances[top:bottom, left:right]
        if min(cv2.boundingRect(is_opaque.view(np.uint8))[2:]) < _MIN_BOX_SIDE:
            return 0
        covered = np.bincount(numbers[is_opaque], minlength=len(areas))
        for number in np.flatnonzero(covered[1:]) + 1:
            if np.count_nonzero(instances == number) - covered[number] < _MIN_VISIBLE_FRACTION * areas[number]:
                return 0
        colors, region = cv2.convertScaleAbs(colors, alpha=rng.lognormal(0, 0.15)), image[top:bottom, left:right]
        if max(cv2.mean(cv2.absdiff(colors, region), is_opaque.view(np.uint8))) < _MIN_CONTRAST:
            return 0
        numbers[is_opaque] = len(areas)

        opacity = alpha.astype(np.float32) / 255
        if self._shadow_strength:
            blur_size = 1 + round(length * rng.uniform(0.03, 0.2))
            shadow = cv2.warpAffine(opacity, np.c_[np.eye(2), self._shadow_offset * length], opacity.shape[::-1])
            shadow = cv2.blur(shadow, (blur_size, blur_size)) * self._shadow_strength
            region[:] = cv2.blendLinear(np.zeros_like(region), region, shadow, 1 - shadow)
        region[:] = cv2.blendLinear(colors, region, opacity, 1 - opacity)
        return int(covered.sum())

    def _simulate_camera(self, image: np.ndarray) -> np.ndarray:
        rng = self._rng
        if rng.random() < 0.15:  # motion blur
            image = cv2.blur(image, (2 * int(rng.integers(1, 4)) + 1, 1)[:: rng.choice([1, -1])])
        image = randomize_lighting(image, rng)
        if rng.random() < 0.4:
            jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 95))])[1]
            return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
        return image
