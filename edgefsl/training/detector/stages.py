"""The two stages of the proposal network: class-agnostic training, then meta-training through the refit."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefsl.detection.boxes import compute_ious
from edgefsl.detection.grid import STRIDE, CellTargets, build_targets
from edgefsl.detection.head_fit import BOX_RIDGE, OBJECTNESS_RIDGE, fit_logistic, select_cells
from edgefsl.detection.proposals import MIN_OBJECTNESS, decode_proposals, suppress_duplicates
from edgefsl.networks.proposal import ProposalHead
from edgefsl.training.detector.losses import compute_detection_loss
from edgefsl.training.detector.recipe import DetectorRecipe
from edgefsl.training.detector.scene_cache import SceneCache, stack_targets
from edgefsl.training.devices import DistributedContext, copy_to_device
from edgefsl.training.recipe import StageOptions
from edgefsl.training.stages import Stage

_SUPPORT_COUNT_RANGE = (2, 6)  # scenes; the rest of a domain's scenes are the queries
_VALIDATION_SUPPORT_COUNT = 4


class _DetectorStage(Stage):
    """Its validation accuracy is the F1 score of the proposals, at an IoU of 0.5, on held-out domains."""

    keeps_best_weights = False

    def __init__(self, head: ProposalHead, caches: Sequence[SceneCache], options: StageOptions, seed: int) -> None:
        super().__init__(options, seed)
        self.head, (self.train_cache, self.validation_cache) = head, caches
        self.device = self.train_cache.targets.device

    def predict_domain(self, domain_index: int) -> tuple[Tensor, list[np.ndarray]]:
        """Return predictions (scenes, rows, columns, 5) for a validation domain, and the true boxes of those scenes."""
        raise NotImplementedError

    @torch.no_grad()
    def measure_accuracy(self) -> float:
        self.eval()
        found_count, box_count, side = 0, 0, self.validation_cache.grid_shape[0] * STRIDE
        for domain_index in range(self.validation_cache.domain_count):
            predictions, true_boxes = self.predict_domain(domain_index)
            for scene_predictions, expected in zip(predictions.cpu().numpy(), true_boxes, strict=True):
                boxes = decode_proposals(scene_predictions, (side, side), MIN_OBJECTNESS).boxes
                boxes = boxes[suppress_duplicates(boxes)]
                found_count += int((compute_ious(expected, boxes) >= 0.5).any(axis=1).sum())
                box_count += len(expected) + len(boxes)
        return 200 * found_count / max(box_count, 1)


class SceneStage(_DetectorStage):
    """Trains the head to find every object."""

    name = "scenes"

    def __init__(self, head: ProposalHead, caches: Sequence[SceneCache], recipe: DetectorRecipe) -> None:
        super().__init__(head, caches, recipe.scenes, recipe.seed)
        self.batch_size, self.uses_cuda_graph = recipe.scenes.batch, self.device.type == "cuda"

    def sample_batch(self, step: int, distributed: DistributedContext) -> tuple[Tensor]:
        rng = np.random.default_rng(self.derive_seed(step, distributed.rank))
        return (copy_to_device(rng.integers(len(self.train_cache.objects), size=self.batch_size), self.device),)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        (indices,) = batch
        predictions = self.head(self.train_cache.get_stages(indices))[0]
        return compute_detection_loss(predictions.flatten(1, 2), self.train_cache.targets[indices].float())

    def predict_domain(self, domain_index: int) -> tuple[Tensor, list[np.ndarray]]:
        cache = self.validation_cache
        indices = cache.get_domain_indices(domain_index)
        return self.head(cache.get_stages(torch.from_numpy(indices)))[0], [cache.objects[index][0] for index in indices]


class EpisodeStage(_DetectorStage):
    """Refits the last layer to some scenes of a domain, and trains on the loss of that fit on the others.

    Only the domain's target objects are labeled, so the fit must also learn to ignore its distractors. The loss of
    the class-agnostic predictions is added, because a gallery without scenes relies on them.
    """

    name = "episodes"

    def __init__(self, head: ProposalHead, caches: Sequence[SceneCache], recipe: DetectorRecipe) -> None:
        super().__init__(head, caches, recipe.episodes, recipe.seed)

    def train(self, mode: bool = True) -> "EpisodeStage":
        """BatchNorm keeps its statistics: those of one domain would not be available to a single frame."""
        super().train(False)
        return self

    def get_backbone_parameters(self) -> Iterable[nn.Parameter]:
        """All but the features' scales, which the first stage did not train, and which take `head_lr`."""
        return (parameter for name, parameter in self.head.named_parameters() if not name.startswith("norms."))

    def sample_batch(self, step: int, distributed: DistributedContext) -> tuple[np.random.Generator]:
        return (np.random.default_rng(self.derive_seed(step, distributed.rank)),)

    def compute_loss(self, *batch: Any) -> Tensor:
        (rng,), cache = batch, self.train_cache
        indices = rng.permutation(cache.get_domain_indices(rng.integers(cache.domain_count)))
        support_count = rng.integers(*_SUPPORT_COUNT_RANGE)
        predictions, refitted, targets = self._run_episode(cache, indices, support_count, rng)
        refitted_loss = compute_detection_loss(refitted, stack_targets(targets[support_count:]).to(self.device))
        return refitted_loss + compute_detection_loss(predictions, cache.targets[torch.from_numpy(indices)].float())

    def predict_domain(self, domain_index: int) -> tuple[Tensor, list[np.ndarray]]:
        cache, rng = self.validation_cache, np.random.default_rng(domain_index)
        indices = cache.get_domain_indices(domain_index)
        refitted = self._run_episode(cache, indices, _VALIDATION_SUPPORT_COUNT, rng)[1]
        objects = [cache.objects[index] for index in indices[_VALIDATION_SUPPORT_COUNT:]]
        return refitted.unflatten(1, cache.grid_shape), [boxes[is_target] for boxes, is_target in objects]

    def _run_episode(
        self, cache: SceneCache, indices: np.ndarray, support_count: int, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, list[CellTargets]]:
        """Return the predictions (scenes, cells, 5), the refitted ones of the queries, and each scene's targets."""
        predictions, *feature_maps = self.head(cache.get_stages(torch.from_numpy(indices)))
        upsampled = [
            F.interpolate(feature_map.permute(0, 3, 1, 2), cache.grid_shape, mode="bilinear").permute(0, 2, 3, 1)
            for feature_map in feature_maps
        ]
        features = torch.cat([*upsampled, torch.ones_like(predictions[..., :1])], dim=3).flatten(
            1, 2
        )  # (scenes, cells, D)
        predictions = predictions.flatten(1, 2)
        objects = [cache.objects[index] for index in indices]
        targets = [build_targets(boxes[is_target], cache.grid_shape) for boxes, is_target in objects]

        logits = predictions[:support_count, :, 0].detach().cpu().numpy()
        selections = [select_cells(logits[index], targets[index], True, rng) for index in range(support_count)]
        scenes = np.repeat(np.arange(support_count), [len(selection[0]) for selection in selections])
        cells, objectness_weights, box_weights = (
            copy_to_device(np.concatenate(part), self.device) for part in zip(*selections, strict=True)
        )
        support = copy_to_device(scenes, self.device), cells
        support_targets = stack_targets(targets[:support_count]).to(self.device)[support]
        residual = fit_differentiable_residual(
            features[support], predictions[support], support_targets, objectness_weights, box_weights
        )
        return predictions, predictions[support_count:] + features[support_count:] @ residual, targets


def fit_differentiable_residual(
    features: Tensor, predictions: Tensor, targets: Tensor, objectness_weights: Tensor, box_weights: Tensor
) -> Tensor:
    """Return the result (D, 5) of `detection.head_fit.fit_residual`, with its gradient.

    The device's own solver finds the logistic optimum. One Newton step from there has the optimum's implicit gradient.
    """
    inputs = features, predictions[:, 0], targets[:, 0], objectness_weights
    feature_array, offsets, objectness_targets, weights = (tensor.detach().cpu().numpy() for tensor in inputs)
    optimum = features.new_tensor(fit_logistic(feature_array, offsets, objectness_targets, weights, OBJECTNESS_RIDGE))
    probabilities = (predictions[:, 0] + features @ optimum).sigmoid()
    gradient = features.T @ (objectness_weights * (probabilities - targets[:, 0])) + OBJECTNESS_RIDGE * optimum
    curvatures = (objectness_weights * probabilities * (1 - probabilities)).detach()
    objectness = optimum[:, None] - _solve_ridge(features.detach(), curvatures, OBJECTNESS_RIDGE, gradient[:, None])
    weighted_errors = box_weights[:, None] * (targets[:, 1:5] - predictions[:, 1:])
    return torch.cat([objectness, _solve_ridge(features, box_weights, BOX_RIDGE, features.T @ weighted_errors)], dim=1)


def _solve_ridge(features: Tensor, weights: Tensor, ridge: float, right_side: Tensor) -> Tensor:
    identity = torch.eye(features.shape[1], device=features.device)
    return torch.linalg.solve(features.T @ (weights[:, None] * features) + ridge * identity, right_side)
