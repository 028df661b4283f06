"""Training stages. A stage defines the batches, the loss and the validation; `Trainer` runs it."""

import zlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.datasets.episodes import EpisodeSampler
from edgefsl.datasets.images import Split
from edgefsl.errors import InputError
from edgefsl.networks.heads import compute_cosines
from edgefsl.training.augmentation import augment_images
from edgefsl.training.devices import DistributedContext, ImageStore, copy_to_device, create_autocast, uses_bfloat16
from edgefsl.training.evaluation import compute_episode_accuracies
from edgefsl.training.methods.base import Method, split_episodes
from edgefsl.training.methods.protonet import ProtoNet, ProtoNetOptions
from edgefsl.training.recipe import EpisodeOptions, PretrainOptions, Recipe, StageOptions


class Stage(nn.Module):
    name: str  # seeds the batches, and is stored in checkpoints
    warmup_fraction = 0.03  # of the steps
    keeps_best_weights = True  # end with the weights of the best validation, rather than the last
    uses_cuda_graph = False  # requires batches of tensors whose shapes depend only on `get_graph_key`

    def __init__(self, options: StageOptions, seed: int) -> None:
        super().__init__()
        self.options, self.seed = options, seed

    def derive_seed(self, step: int, rank: int) -> list[int]:
        return [self.seed, zlib.crc32(self.name.encode()), step, rank]

    def get_backbone_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters that train at `options.lr`. All others train at `options.head_lr`."""
        return ()

    def get_graph_key(self, step: int) -> Hashable:
        """Return a value that changes whenever `step` needs a new CUDA graph."""
        return None

    def sample_batch(self, step: int, distributed: DistributedContext) -> tuple[Any, ...]:
        """Return the arguments of `compute_loss`. They must depend only on the seed, `step` and the process."""
        raise NotImplementedError

    def compute_loss(self, *batch: Any) -> Tensor:
        raise NotImplementedError

    def measure_accuracy(self) -> float:
        """Return the validation accuracy, in percent."""
        raise NotImplementedError


@dataclass(frozen=True)
class TrainingData:
    train_split: Split
    train_images: ImageStore
    validation_images: ImageStore
    validation_indices: np.ndarray  # (episodes, ways, shots + queries)


class ImageStage(Stage):
    """A stage that trains `method` on augmented images, and validates it on few-shot episodes."""

    def __init__(self, method: Method, recipe: Recipe, data: TrainingData, options: StageOptions) -> None:
        super().__init__(options, recipe.seed)
        self.method, self.recipe, self.data = method, recipe, data
        self.device = data.train_images.device
        self.is_bfloat16_enabled = uses_bfloat16(recipe.precision, self.device)
        self.uses_cuda_graph = self.device.type == "cuda" and recipe.cuda_graph
        self.crop_size = recipe.data.size  # of the most recently sampled batch

    def sample_indices(self, seed: list[int]) -> np.ndarray:
        """Return the indices of one step's training images."""
        raise NotImplementedError

    def compute_augmented_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def get_crop_size(self, step: int) -> int:
        return self.recipe.data.size

    def get_graph_key(self, step: int) -> Hashable:
        return self.get_crop_size(step)

    def get_backbone_parameters(self) -> Iterable[nn.Parameter]:
        return self.method.backbone.parameters()

    def sample_batch(self, step: int, distributed: DistributedContext) -> tuple[Tensor, Tensor]:
        self.crop_size = self.get_crop_size(step)
        indices = self.sample_indices(self.derive_seed(step, distributed.rank))
        return self.data.train_images[indices], copy_to_device(self.data.train_split.labels[indices], self.device)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        images, labels = batch
        images = augment_images(images, self.recipe.augment, self.crop_size)
        with create_autocast(self.device, self.is_bfloat16_enabled):
            return self.compute_augmented_loss(images, labels)

    def measure_accuracy(self) -> float:
        return float(compute_validation_accuracies(self.method, self.recipe, self.data).mean())


class PretrainingStage(ImageStage):
    """Supervised training on all training classes, with a cosine classifier (Gidaris and Komodakis 2018)."""

    name = "pretrain"
    options: PretrainOptions

    def __init__(self, method: Method, recipe: Recipe, data: TrainingData) -> None:
        super().__init__(ProtoNet(method.backbone, ProtoNetOptions(name="protonet")), recipe, data, recipe.pretrain)
        split, feature_dim = data.train_split, method.backbone.feature_dim
        self.class_count, self.image_count = len(split.classes), len(split.labels)
        if self.class_count < 2:
            raise InputError(f"Pretraining needs 2 classes, but {split.title} has only {', '.join(split.names)}.")
        output_count = self.class_count * (4 if self.options.rotated_fraction else 1)
        self.weight = nn.Parameter(torch.randn(output_count, feature_dim) / feature_dim**0.5)

    def get_crop_size(self, step: int) -> int:
        full_size = super().get_crop_size(step)
        return min(full_size, self.options.small_size) if step < self.options.small_steps else full_size

    def sample_indices(self, seed: list[int]) -> np.ndarray:
        batch_size = min(self.options.batch, self.image_count)
        return np.random.default_rng(seed).choice(self.image_count, batch_size, replace=False)

    def compute_augmented_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        count_per_rotation = round(len(images) * self.options.rotated_fraction) // 3
        if count_per_rotation:  # every rotation by a multiple of 90 degrees is a separate class
            sizes = [len(images) - 3 * count_per_rotation, *[count_per_rotation] * 3]
            images = torch.cat([part.rot90(index, (1, 2)) for index, part in enumerate(images.split(sizes))])
            labels = torch.cat([part + index * self.class_count for index, part in enumerate(labels.split(sizes))])
        return self.compute_classification_loss(self.method.backbone(images), labels)

    def compute_classification_loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        logits = self.options.scale * compute_cosines(embeddings, self.weight)  # (B, outputs)
        return F.cross_entropy(logits, labels, label_smoothing=self.options.label_smoothing)


class EpisodicStage(ImageStage):
    """Meta-training with the method's own loss, on `episodes.tasks` tasks per step."""

    name = "episodes"
    options: EpisodeOptions

    def __init__(self, method: Method, recipe: Recipe, data: TrainingData) -> None:
        options = recipe.episodes
        super().__init__(method, recipe, data, options)
        self.sampler = EpisodeSampler.create_for_split(
            data.train_split, options.ways, options.shots, options.queries, 5
        )

    def sample_indices(self, seed: list[int]) -> np.ndarray:
        return self.sampler.sample_episodes(self.options.tasks, seed).ravel()

    def compute_augmented_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        episodes = self.method.encode_images(images).unflatten(0, (self.options.tasks, self.sampler.way_count, -1))
        return self.method.compute_loss(*split_episodes(episodes, self.options.shots))

    def train(self, mode: bool = True) -> "EpisodicStage":
        """Without `train_norm`, BatchNorm uses its running statistics, so embeddings are independent of the batch."""
        super().train(mode and self.options.train_norm)
        return self


def compute_validation_accuracies(method: Method, recipe: Recipe, data: TrainingData) -> np.ndarray:
    images = data.validation_images
    with create_autocast(images.device, uses_bfloat16(recipe.precision, images.device)):
        return compute_episode_accuracies(method, images, data.validation_indices, recipe.validation.shots)
