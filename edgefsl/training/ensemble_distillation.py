"""Distilling an ensemble of checkpoints, which share their frozen layers, into one backbone."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from edgefsl.errors import InputError
from edgefsl.networks.backbones import Backbone
from edgefsl.networks.heads import l2_normalize
from edgefsl.progress import ProgressTracker
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.devices import create_autocast, move_to_device
from edgefsl.training.frozen_cache import CachedPretrainingStage
from edgefsl.training.methods.base import Method
from edgefsl.training.recipe import Recipe
from edgefsl.training.stages import TrainingData


class DistillationStage(CachedPretrainingStage):
    """Replaces the classifier's loss: the student learns the ensemble's mean similarities, without labels."""

    def __init__(
        self, method: Method, recipe: Recipe, data: TrainingData, track: ProgressTracker, teachers: Sequence[Backbone]
    ) -> None:
        super().__init__(method, recipe, data, track)
        self.teachers = tuple(teachers)  # not submodules, so they stay in evaluation mode and out of the resume file
        for teacher in self.teachers:
            move_to_device(teacher, self.device)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        feature_maps = batch[0].float().permute(0, 3, 1, 2)
        with create_autocast(self.device, self.is_bfloat16_enabled):
            with torch.no_grad():
                targets = torch.cat([self._embed_positions(teacher, feature_maps) for teacher in self.teachers], 1)
            outputs = self._embed_positions(self.method.backbone, feature_maps)
        return compute_similarity_error(outputs, targets / len(self.teachers) ** 0.5)

    def _embed_positions(self, network: Backbone, feature_maps: Tensor) -> Tensor:
        """Return the unit embeddings under the student's pooling, split by position: (B × positions, C)."""
        student = self.method.backbone
        features = network.forward_features(feature_maps, start_layer=student.frozen_layer_count)
        embeddings = l2_normalize(student.forward_head(features))
        return embeddings.unflatten(1, (features.shape[1], -1)).transpose(1, 2).flatten(0, 1)


def compute_similarity_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return |OO' − TT'|² / |TT'|² for the rows of `outputs` and `targets`, without forming those (N, N) matrices."""
    output_term, cross_term, target_term = (
        (left.T @ right).square().sum() for left, right in ((outputs, outputs), (outputs, targets), (targets, targets))
    )
    return (output_term - 2 * cross_term) / target_term + 1


def load_teacher(path: Path, student: Backbone) -> Checkpoint:
    """Load the checkpoint at `path`. Its backbone must have the frozen weights of `student`, and the same shapes."""
    checkpoint = Checkpoint.load(path)
    weights = checkpoint.method.backbone.state_dict()
    for name, parameter in student.named_parameters():
        has_same_shape = name in weights and weights[name].shape == parameter.shape
        if not has_same_shape or not (parameter.requires_grad or torch.equal(weights[name], parameter)):
            raise InputError(
                f"{path} cannot be one of pretrain.teachers: its {name} differs from this backbone's. "
                "A teacher must have the same architecture, and the same weights in backbone.frozen_layers."
            )
    return checkpoint
