"""The training loop: runs stages in order, with validation, progress reports and resumption."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgefsl.errors import EdgeFSLError, InputError
from edgefsl.progress import ProgressTracker, track_silently
from edgefsl.training.checkpoint import RecipeT, TrainingHistory, ValidationRecord
from edgefsl.training.devices import DistributedContext, choose_device, describe_device, join_process_group
from edgefsl.training.optimizer import StageOptimizer
from edgefsl.training.resume import TensorGroups, load_resume_file, restore_stage, save_resume_file
from edgefsl.training.stages import Stage

Report = Callable[[str], None]  # receives one line of progress


def discard_report(line: str) -> None:
    pass


@dataclass(frozen=True)
class TrainingContext:
    device: torch.device
    distributed: DistributedContext
    track: ProgressTracker = track_silently
    report: Report = discard_report

    def create_history(self, recipe: RecipeT, data_fingerprint: str) -> TrainingHistory[RecipeT]:
        history_class: Any = TrainingHistory.__class_getitem__(type(recipe))  # it also parses the resume file
        hardware, process_count = describe_device(self.device), self.distributed.world_size
        return history_class(recipe=recipe, data=data_fingerprint, hardware=hardware, processes=process_count)


@contextmanager
def create_training_context(
    device_name: str = "auto", track: ProgressTracker = track_silently, report: Report = discard_report
) -> Iterator[TrainingContext]:
    """Select the device and join `torchrun`'s process group, if any. Only rank 0 reports progress."""
    device = choose_device(device_name)
    with join_process_group(device) as distributed:
        if distributed.rank:
            track, report = track_silently, discard_report
        yield TrainingContext(device, distributed, track, report)


class Trainer:
    """Extends `history`, and writes `resume_path` at every validation. Unless `restart`, resumes from that file."""

    def __init__(
        self, context: TrainingContext, history: TrainingHistory[Any], resume_path: Path, restart: bool = False
    ) -> None:
        self.context, self.history, self.resume_path = context, history, resume_path
        self.resume_state: TensorGroups = {}
        if resume_path.exists() and not restart:
            self.resume_state, self.history = load_resume_file(resume_path, type(history))
            require_same_run(history, self.history, resume_path)
            record = self.history.validations[-1]
            context.report(f"Resuming from step {record.step} of {record.stage}.")

    def run_stages(self, stages: Sequence[Stage]) -> None:
        self._require_same_progress()
        self.last_validation_time = time.monotonic()
        if self.resume_state:  # the saved weights already include the effect of the earlier stages
            stages = stages[[stage.name for stage in stages].index(self.history.validations[-1].stage) :]
        for stage in stages:
            self._run_stage(stage)
            self.resume_state = {}

    def _run_stage(self, stage: Stage) -> None:
        context, step_count = self.context, stage.options.steps
        optimizer = StageOptimizer(stage, context.distributed)
        first_step, best_weights = 0, {}
        if self.resume_state:
            first_step = self.history.validations[-1].step
            best_weights = restore_stage(self.resume_state, stage, optimizer.optimizer)
        elif stage.options.validate_start:
            best_weights = self._validate_stage(optimizer, 0, None, best_weights)
        start_time, losses = time.monotonic(), []
        for step in context.track(range(first_step, step_count), stage.name.capitalize()):
            losses.append(optimizer.run_step(step))
            completed = step + 1
            if completed % stage.options.validate_every and completed < step_count:
                continue
            loss = torch.stack(losses).mean()
            losses.clear()
            context.distributed.average_tensors(
                [loss, *(buffer for buffer in stage.buffers() if buffer.is_floating_point())]
            )
            if not math.isfinite(loss.item()):
                raise EdgeFSLError(
                    f"The loss is not finite by step {completed} of {stage.name}. Lower its lr, and add --restart."
                )
            best_weights = self._validate_stage(optimizer, completed, loss.item(), best_weights)
            seconds_per_step = (time.monotonic() - start_time) / (completed - first_step)
            remaining = timedelta(seconds=round(seconds_per_step * (step_count - completed)))
            context.report(
                f"{stage.name} {completed}/{step_count}: loss {loss.item():.3f}, "
                f"validation {self.history.validations[-1].accuracy:.2f}%, {remaining} left"
            )
        if stage.keeps_best_weights:
            stage.load_state_dict(best_weights)
            best = self.history.get_best_validation(stage.name)
            context.report(f"{stage.name}: kept step {best.step}, with validation {best.accuracy:.2f}%")
        context.distributed.broadcast_tensors(list(stage.state_dict().values()))

    def _validate_stage(
        self, optimizer: StageOptimizer, step: int, loss: float | None, best_weights: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Append a validation to the history, write the resume file, and return the updated `best_weights`."""
        stage = optimizer.stage
        record = ValidationRecord(stage=stage.name, step=step, loss=loss, accuracy=stage.measure_accuracy())
        stage.train()
        self.history.validations.append(record)
        if self.history.get_best_validation(stage.name) is record:
            best_weights = {name: tensor.clone() for name, tensor in stage.state_dict().items()}
        previous_time, self.last_validation_time = self.last_validation_time, time.monotonic()
        self.history.seconds += self.last_validation_time - previous_time
        if self.context.distributed.rank == 0:
            save_resume_file(self.resume_path, self.history, stage, optimizer.optimizer, best_weights)
        return best_weights

    def _require_same_progress(self) -> None:
        validation_count = len(self.history.validations)
        mean_count = torch.tensor(float(validation_count), device=self.context.device)
        self.context.distributed.average_tensors([mean_count])
        if mean_count.item() != validation_count:
            raise EdgeFSLError(f"Not every machine has {self.resume_path}. Copy it from the first to the others.")


def require_same_run(expected: TrainingHistory[Any], stored: TrainingHistory[Any], path: Path) -> None:
    """Raise unless `stored`, which was read from `path`, has the recipe, data and process count of `expected`."""
    differences = {"recipe": "another recipe", "data": "other images", "processes": "another number of processes"}
    for field, difference in differences.items():
        if stored.model_dump()[field] != expected.model_dump()[field]:
            raise InputError(
                f"{path} is from a run with {difference}. Give another --out, or replace it with --restart."
            )
