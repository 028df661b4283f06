"""Views of one object in a simulated camera setup: independent photos, or the similar frames of one take."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edgefsl.datasets.compositing import randomize_lighting
from edgefsl.datasets.synthetic.textures import sample_log_uniform, sample_texture

IMAGE_SIZE = 224
_GRID_SIZE = 4  # control points on each side, of the deformation that stands in for a rotation in depth
_POSE_SIZE = 6 + 2 * _GRID_SIZE**2  # angle, scale, aspect ratio, shear, two shifts, then the deformation
_COORDINATES = np.stack(np.meshgrid(*[np.linspace(-1, 1, IMAGE_SIZE, dtype=np.float32)] * 2), axis=2)


@dataclass(frozen=True)
class Setup:
    """What the classes of one family share."""

    pose_spread: float  # multiplies the standard deviations of a pose
    angle_spread: float  # radians
    lighting_spread: float  # from 0 to 1
    scale: float  # of the object, as a fraction of the image
    surfaces: Sequence[np.ndarray]  # backgrounds; one for a fixed camera
    take_correlation: float  # of the poses of a class's shots; 0 for independent photos
    query_offset: np.ndarray  # (_POSE_SIZE,), added to the pose of every query, as if the camera had moved

    @classmethod
    def sample(cls, photos: Sequence[np.ndarray], scale: float, rng: np.random.Generator) -> "Setup":
        surface_count = rng.choice([1, 1, 3, 30])
        return cls(
            pose_spread=sample_log_uniform(rng, 0.5, 2),
            angle_spread=rng.choice([0.1, 0.3, 0.6, 3]),
            lighting_spread=rng.uniform(0.1, 1),
            scale=scale,
            surfaces=[sample_texture(photos, IMAGE_SIZE, rng) for _ in range(surface_count)],
            take_correlation=rng.uniform(0.6, 0.97) if rng.random() < 0.3 else 0,
            query_offset=rng.normal(0, rng.choice([0, 0, 0.7]), _POSE_SIZE),
        )

    def render_class(
        self, layer: np.ndarray, shot_count: int, query_count: int, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the shots and the queries of `layer`, which is a BGR photo or a BGRA sprite."""
        take_pose, take_seed = rng.normal(size=_POSE_SIZE), int(rng.integers(2**32))

        def sample_pose(correlation: float) -> np.ndarray:
            return correlation**0.5 * take_pose + (1 - correlation) ** 0.5 * rng.normal(size=_POSE_SIZE)

        shots = []
        for _ in range(shot_count):  # the frames of a take share their surface and lighting
            scene_rng = np.random.default_rng(take_seed) if self.take_correlation else rng
            shots.append(self.render_view(layer, sample_pose(self.take_correlation), scene_rng))
        queries = []
        for _ in range(query_count):
            scene_rng = np.random.default_rng(take_seed) if self.take_correlation and rng.random() < 0.5 else rng
            pose = sample_pose(self.take_correlation * rng.random()) + self.query_offset
            queries.append(self.render_view(layer, pose, scene_rng))
        return shots, queries

    def render_view(self, layer: np.ndarray, pose: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        surface = self.surfaces[int(rng.integers(len(self.surfaces)))]
        image = warp_layer(layer, self.pose_spread * pose, self.angle_spread * pose[0], self.scale)
        if image.shape[2] == 4:
            alpha = image[..., 3].astype(np.float32) / 255
            image = cv2.blendLinear(np.ascontiguousarray(image[..., :3]), surface, alpha, 1 - alpha)
        return cv2.addWeighted(image, 1 - self.lighting_spread, randomize_lighting(image, rng), self.lighting_spread, 0)

    def render_backgrounds(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return views of the empty scene."""
        return [self.render_view(np.zeros((2, 2, 4), np.uint8), np.zeros(_POSE_SIZE), rng) for _ in range(count)]


def deform_layer(layer: np.ndarray, spread: float, rng: np.random.Generator) -> np.ndarray:
    """Return `layer` with another shape, as a square of IMAGE_SIZE."""
    pose = np.concatenate([np.zeros(6), rng.normal(0, spread, _POSE_SIZE - 6)])
    return warp_layer(layer, pose, 0, 0.9)


def warp_layer(layer: np.ndarray, pose: np.ndarray, angle: float, scale: float) -> np.ndarray:
    """Return (IMAGE_SIZE, IMAGE_SIZE, channels). A photo is extended by reflection, and a sprite is transparent."""
    cosine, sine = np.cos(angle), np.sin(angle)
    stretch = np.exp(0.15 * pose[1]) / scale * np.array([[np.exp(0.15 * pose[2]), 0.1 * pose[3]], [0, 1]])
    linear = stretch @ np.array([[cosine, -sine], [sine, cosine]])
    offsets = 0.07 * pose[6:].reshape(_GRID_SIZE, _GRID_SIZE, 2) + 0.12 * pose[4:6]
    points = cv2.transform(_COORDINATES, linear) + cv2.resize(
        offsets.astype(np.float32), (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC
    )
    half_size = np.array(layer.shape[1::-1]) / 2
    points = cv2.transform(points, np.column_stack([half_size.max() * np.eye(2), half_size]))
    border = cv2.BORDER_CONSTANT if layer.shape[2] == 4 else cv2.BORDER_REFLECT
    return cv2.remap(layer, points[..., 0], points[..., 1], cv2.INTER_LINEAR, borderMode=border)
