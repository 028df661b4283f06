"""Open-set episodes over cached backbone features."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from edgefsl.datasets.compositing import composite_object, randomize_lighting
from edgefsl.datasets.images import Split
from edgefsl.errors import InputError
from edgefsl.imaging.augmentations import AUGMENTATIONS, render_augmentations
from edgefsl.imaging.decoding import read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.networks.backbones import Backbone
from edgefsl.progress import ProgressTracker
from edgefsl.training.devices import create_autocast, embed_in_batches, uses_bfloat16
from edgefsl.training.projection.recipe import ProjectionRecipe

_EPISODE_CLASS_COUNT, _KNOWN_CLASS_COUNT = 12, 8  # the other classes of an episode are unknown


@dataclass(frozen=True)
class OpenSetEpisode:
    support: Tensor  # (ways, shots, augmentations, D)
    queries: Tensor  # (queries, D)
    query_labels: Tensor  # (queries,); an unknown class has the label `ways`


@dataclass(frozen=True)
class FeatureCache:
    support: Tensor  # (classes, instances, shots, augmentations, D)
    queries: Tensor  # (classes, instances, queries, D)
    unmodified: Tensor  # (classes, images, D)

    @classmethod
    @torch.no_grad()
    def extract_features(
        cls, split: Split, backbone: Backbone, recipe: ProjectionRecipe, device: torch.device, track: ProgressTracker
    ) -> "FeatureCache":
        min_image_count = max(recipe.instance_count, recipe.image_count)
        if len(split.classes) < 6 or split.counts.min() < min_image_count:
            raise InputError(
                f"{split.title} has {len(split.classes)} classes, the smallest of {split.counts.min()} images. "
                f"Training needs 6 classes of {min_image_count}. Add images, or lower `things` and `photos`."
            )
        rng, size = np.random.default_rng(recipe.seed), backbone.input_size
        image_paths = [path for image_class in split.classes for path in image_class.image_paths]

        def render_scene(instance: np.ndarray) -> np.ndarray:
            """Composite `instance` on another image (one time in three), or else on a smooth gradient."""
            background = read_image(image_paths[rng.integers(len(image_paths))], size)
            gradient = cv2.resize(background, (2, 2), interpolation=cv2.INTER_AREA)
            return randomize_lighting(
                composite_object(instance, background if rng.random() < 1 / 3 else gradient, size, rng), rng
            )

        def embed_images(images: list[np.ndarray]) -> Tensor:
            with create_autocast(device, uses_bfloat16(recipe.precision, device)):
                return embed_in_batches(backbone, torch.from_numpy(np.array(images)).to(device)).cpu()

        class_features = []
        for image_class in track(split.classes, "Compositing and embedding images"):
            class_images = [
                resize_to_square(read_image(path, size), size) for path in image_class.image_paths[:min_image_count]
            ]
            instances = class_images[: recipe.instance_count]
            support_scenes = [
                augmented
                for instance in instances
                for _ in range(recipe.shots)
                for augmented in render_augmentations(render_scene(instance), size)
            ]
            query_scenes = [render_scene(instance) for instance in instances for _ in range(recipe.queries)]
            class_features.append(
                (
                    embed_images(support_scenes).unflatten(
                        0, (recipe.instance_count, recipe.shots, len(AUGMENTATIONS))
                    ),
                    embed_images(query_scenes).unflatten(0, (recipe.instance_count, recipe.queries)),
                    embed_images(class_images[: recipe.image_count]),
                )
            )
        return cls(*map(torch.stack, zip(*class_features, strict=True)))

    def split_classes(self) -> tuple["FeatureCache", "FeatureCache"]:
        first, second = (FeatureCache(*(tensor[start::2] for tensor in vars(self).values())) for start in (0, 1))
        return first, second

    def sample_episode(self, rng: np.random.Generator) -> OpenSetEpisode:
        """Sample an instance-level episode (every instance is a class) or a category-level one, with equal odds."""
        class_count, instance_count, scene_count = self.support.shape[:3]
        if rng.random() < 0.5:
            class_indices = rng.permutation(class_count)[: math.ceil(_EPISODE_CLASS_COUNT / instance_count)].tolist()
            selected = rng.permutation(len(class_indices) * instance_count)[:_EPISODE_CLASS_COUNT].tolist()
            support = self.support[class_indices].flatten(0, 1)[selected, : int(rng.integers(scene_count)) + 1]
            queries = self.queries[class_indices].flatten(0, 1)[selected]
        else:
            selected, order = (
                rng.permutation(class_count)[:_EPISODE_CLASS_COUNT].tolist(),
                rng.permutation(instance_count),
            )
            support_indices, query_indices = (
                part.tolist() for part in np.split(order, [rng.integers(min(5, instance_count - 1)) + 1])
            )
            support, queries = (
                self.support[selected][:, support_indices, 0],
                self.queries[selected][:, query_indices[:6], 0],
            )
        way_count = len(selected) * _KNOWN_CLASS_COUNT // _EPISODE_CLASS_COUNT
        query_labels = torch.arange(len(selected)).clamp(max=way_count).repeat_interleave(queries.shape[1])
        return OpenSetEpisode(support[:way_count], queries.flatten(0, 1), query_labels)
