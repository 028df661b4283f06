"""The resume file: the current and the best weights, the optimizer state and the history.

It holds no RNG state. All sampling is determined by the recipe's seed, the stage, the step and the process rank.
"""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from edgefsl.errors import InputError
from edgefsl.training.checkpoint import TrainingHistory, load_weights, read_tensor_file, write_tensor_file
from edgefsl.training.stages import Stage

FILE_KIND = "resume-point"
TensorGroups = dict[str, dict[str, Tensor]]


def save_resume_file(
    path: Path, history: TrainingHistory[Any], stage: Stage, optimizer: Optimizer, best_weights: dict[str, Tensor]
) -> None:
    groups = {"now": stage.state_dict(), "best": best_weights}
    groups |= {f"optimizer{index}": state for index, state in optimizer.state_dict()["state"].items()}
    tensors = {f"{prefix}/{name}": tensor for prefix, group in groups.items() for name, tensor in group.items()}
    write_tensor_file(path, FILE_KIND, tensors, history)


def load_resume_file(
    path: Path, history_class: type[TrainingHistory[Any]]
) -> tuple[TensorGroups, TrainingHistory[Any]]:
    try:
        tensors, history = read_tensor_file(path, FILE_KIND, history_class)
    except InputError as error:
        raise InputError(f"{error} To train from the beginning, add --restart.") from None
    groups: TensorGroups = {}
    for key, tensor in tensors.items():
        prefix, name = key.split("/", 1)
        groups.setdefault(prefix, {})[name] = tensor
    return groups, history


def restore_stage(groups: TensorGroups, stage: Stage, optimizer: Optimizer) -> dict[str, Tensor]:
    """Load `groups` into `stage` and `optimizer`, and return the best weights so far."""
    load_weights(stage, groups["now"], "The resume file does not match the recipe. Add --restart")
    state = {int(key.removeprefix("optimizer")): group for key, group in groups.items() if key.startswith("optimizer")}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return groups["best"]
