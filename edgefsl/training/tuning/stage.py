"""The training stage of fine-tuning. All losses are computed on one batch of (ways, shots + queries) images."""

import math
from collections.abc import Hashable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.datasets.images import Split
from edgefsl.evaluation.held_out import HeldOutSet
from edgefsl.matchers.config import MatcherConfig
from edgefsl.networks.heads import ProjectedBackbone, compute_cosines, l2_normalize
from edgefsl.training.augmentation import augment_images
from edgefsl.training.devices import (
    DistributedContext,
    ImageStore,
    copy_to_device,
    create_autocast,
    create_embedder,
    embed_in_batches,
    uses_bfloat16,
)
from edgefsl.training.recipe import StageOptions
from edgefsl.training.stages import Stage
from edgefsl.training.tuning.folding import fold_batch_norms
from edgefsl.training.tuning.losses import DistillationLoss, EpisodeLoss, Teacher
from edgefsl.training.tuning.recipe import TuningRecipe
from edgefsl.training.tuning.scenes import render_scenes

_VALIDATION_COUNT = 5  # in a run
_INITIAL_IMAGE_COUNT = 8  # of each class, which set the center and the classifier's first weights
_TEACHER_CENTER_IMAGE_COUNT = 256


class TuningStage(Stage):
    name = "tuning"
    warmup_fraction = 0.1
    keeps_best_weights = False  # the schedule ends at a learning rate of 0, and candidates are compared afterwards
    center: Tensor

    def __init__(
        self,
        network: ProjectedBackbone,
        head: MatcherConfig,
        recipe: TuningRecipe,
        split: Split,
        images: ImageStore,
        held_out: HeldOutSet,
    ) -> None:
        way_count = recipe.ways if recipe.instances_per_class else min(recipe.ways, len(split.classes))
        self.batch_shape = (way_count, math.ceil(recipe.ways / way_count) * (recipe.shots + recipe.queries))
        step_count = min(recipe.steps, math.ceil(recipe.max_epochs * len(split.labels) / math.prod(self.batch_shape)))
        options = StageOptions(
            steps=step_count,
            validate_every=math.ceil(step_count / _VALIDATION_COUNT),
            validate_start=False,
            lr=recipe.lr,
            head_lr=recipe.head_lr,
            weight_decay=recipe.weight_decay,
        )
        super().__init__(options, recipe.seed)
        self.network, self.head, self.recipe = network, head, recipe
        self.split, self.images, self.held_out, self.device = split, images, held_out, images.device
        self.is_bfloat16_enabled = uses_bfloat16(recipe.precision, self.device)
        self.uses_cuda_graph = self.device.type == "cuda" and recipe.cuda_graph
        self.is_quantized = False  # in the most recently sampled step

        initial_images = images[split.select_rows(_INITIAL_IMAGE_COUNT, recipe.seed).ravel()]
        embeddings = embed_in_batches(network, initial_images).unflatten(0, (len(split.classes), -1))
        self.register_buffer("center", embeddings.mean((0, 1)))
        self.class_weights = nn.Parameter(l2_normalize(l2_normalize(embeddings - self.center).mean(1)))
        self.episode_loss = EpisodeLoss(recipe.shots, head.shrinkage)
        network.projection.requires_grad_(recipe.train_projection)
        if recipe.loss.distillation:
            stride = math.ceil(len(initial_images) / _TEACHER_CENTER_IMAGE_COUNT)
            self.teacher = Teacher(recipe.teachers, initial_images[::stride])
            self.distillation_loss = DistillationLoss(len(self.center), self.teacher.dimension)

    def get_backbone_parameters(self) -> Iterable[nn.Parameter]:
        return self.network.parameters()

    def get_graph_key(self, step: int) -> Hashable:
        return step >= (1 - self.recipe.quantized_fraction) * self.options.steps

    def train(self, mode: bool = True) -> "TuningStage":
        """BatchNorm keeps its published statistics: those of small batches from one domain generalize worse."""
        super().train(False)
        return self

    def sample_batch(self, step: int, distributed: DistributedContext) -> tuple[Tensor, Tensor]:
        self.is_quantized = bool(self.get_graph_key(step))
        rows = self._sample_rows(np.random.default_rng(self.derive_seed(step, distributed.rank))).ravel()
        return self.images[rows], copy_to_device(self.split.labels[rows], self.device)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        images, labels = batch
        images, weights = self._augment_images(images), self.recipe.loss
        with create_autocast(self.device, self.is_bfloat16_enabled):
            targets = self.teacher.embed_images(images) if weights.distillation else None
            with fold_batch_norms(self.network, self.is_quantized):
                features = self.network.features(images)
        embeddings = l2_normalize(features.float() @ self.network.projection - self.center)
        loss = embeddings.new_zeros(())
        if weights.classification:
            logits = self.recipe.scale * compute_cosines(embeddings, self.class_weights)
            loss += weights.classification * F.cross_entropy(
                logits, labels, label_smoothing=self.recipe.label_smoothing
            )
        if weights.episodes:
            loss += weights.episodes * self.episode_loss(embeddings.unflatten(0, self.batch_shape))
        if targets is not None:
            loss += weights.distillation * self.distillation_loss(embeddings, targets)
        return loss

    def measure_accuracy(self) -> float:
        """Without test-time augmentations, which would cost ten times more."""
        embeddings = self.held_out.embed_images(create_embedder(self.network, self.device), is_augmented=False)
        accuracies = self.held_out.measure_accuracies(embeddings, "whitened", self.center.cpu().numpy(), self.head)
        return float(accuracies.mean())

    def _sample_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Return the rows (ways, views) of a batch. The instances of one class are hard negatives for each other."""
        split, (way_count, view_count) = self.split, self.batch_shape
        instance_count = self.recipe.instances_per_class
        class_count = math.ceil(way_count / instance_count) if instance_count else way_count
        class_indices = np.resize(rng.permutation(len(split.classes)), class_count).tolist()
        rows = np.array([split.sample_rows(index, instance_count or view_count, rng) for index in class_indices])
        return rng.permutation(rows.ravel())[:way_count, None].repeat(view_count, 1) if instance_count else rows

    def _augment_images(self, images: Tensor) -> Tensor:
        augmented = augment_images(images, self.recipe.augment, self.recipe.crop_size)
        if not self.recipe.scene_fraction:
            return augmented
        is_scene = torch.rand(len(images), 1, 1, 1, device=self.device) < self.recipe.scene_fraction
        return torch.where(is_scene, render_scenes(images, self.recipe.crop_size), augmented)
