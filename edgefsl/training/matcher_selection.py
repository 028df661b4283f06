"""Choosing the matcher that a checkpoint is exported with."""

import numpy as np
import torch

from edgefsl.evaluation.held_out import HeldOutSet, is_more_accurate
from edgefsl.matchers.classifier import MATCHERS
from edgefsl.matchers.config import MatcherConfig
from edgefsl.matchers.support import l2_normalize
from edgefsl.training.devices import create_embedder
from edgefsl.training.methods.base import Method
from edgefsl.training.trainer import Report


def select_matcher(method: Method, held_out: HeldOutSet, device: torch.device, report: Report) -> str | None:
    """Return the matcher that validates best, or None if none is measurably more accurate than `method.matcher`."""
    embed_images = create_embedder(method.backbone, device)

    def embed_as_exported(images: np.ndarray) -> np.ndarray:
        return l2_normalize(embed_images(images)) if method.requires_unit_embeddings else embed_images(images)

    embeddings, config = held_out.embed_images(embed_as_exported), MatcherConfig(**method.get_matcher_parameters())
    center = embeddings.queries.mean(axis=0)
    accuracies = {name: held_out.measure_accuracies(embeddings, name, center, config) for name in MATCHERS}
    scores = ", ".join(f"{name} {values.mean():.1f}%" for name, values in accuracies.items())
    report(f"Matchers, {held_out.way_count}-way {held_out.shot_count}-shot on the validation classes: {scores}")
    best_name = max(accuracies, key=lambda name: accuracies[name].mean())
    return best_name if is_more_accurate(accuracies[best_name], accuracies[str(method.matcher)]) else None
