"""The inner loop of MAML and CAVIA behind a NumPy interface, for enrollment."""

from pathlib import Path

import numpy as np
import torch

from edgefsl.errors import ModelError
from edgefsl.models.adapters import InnerLoop, LastLayer
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.methods.base import Method, TaskState


@torch.no_grad()
def fit_task(method: Method, images: np.ndarray, shot_counts: np.ndarray) -> TaskState:
    """Fit `method` to one task: `images` (N, size, size, 3) in class order, with `shot_counts` per class."""
    support_one_hot = torch.eye(len(shot_counts)).repeat_interleave(torch.tensor(shot_counts), dim=0)  # (N, classes)
    return method.fit_support(method.encode_images(torch.tensor(images))[None], support_one_hot)


def load_inner_loop(checkpoint_path: Path) -> InnerLoop:
    method = Checkpoint.load(checkpoint_path).method

    def run_inner_loop(images: np.ndarray, shot_counts: np.ndarray) -> tuple[dict[str, np.ndarray], LastLayer]:
        state = {name: value[0].detach().numpy() for name, value in fit_task(method, images, shot_counts).items()}
        if not all(np.isfinite(value).all() for value in state.values()):
            raise ModelError(f"the gradient steps from {checkpoint_path} produced values that are not finite.")
        last_layer = LastLayer(state.pop("weight"), state.pop("center")[0])
        return state, last_layer

    return run_inner_loop
