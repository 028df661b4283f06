"""The optimizer and the learning rate schedule of a stage."""

import math

import numpy as np
import torch
from torch import Tensor

from edgefsl.training.backward_pass import BackwardPass
from edgefsl.training.devices import DistributedContext
from edgefsl.training.muon import Muon, is_kernel
from edgefsl.training.stages import Stage


class StageOptimizer:
    def __init__(self, stage: Stage, distributed: DistributedContext) -> None:
        self.stage, self.distributed = stage, distributed
        self.parameters = [parameter for parameter in stage.parameters() if parameter.requires_grad]
        self.optimizer = self._build_optimizer()
        self.graph_key, self.backward_pass = stage.get_graph_key(0), self._build_backward_pass()
        stage.train()

    def run_step(self, step: int) -> Tensor:
        """Update the weights once. The returned loss stays on the device, because reading it would synchronize."""
        stage = self.stage
        if step % stage.options.validate_every == 0:  # a run resumes only at these steps
            seed = np.random.SeedSequence(stage.derive_seed(step, self.distributed.rank))
            torch.manual_seed(int(seed.generate_state(1)[0]))
        if self.graph_key != stage.get_graph_key(step):
            self.graph_key, self.backward_pass = stage.get_graph_key(step), self._build_backward_pass()
        loss = self.backward_pass(*stage.sample_batch(step, self.distributed))
        self.distributed.average_tensors(
            [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        )
        torch.nn.utils.clip_grad_norm_(self.parameters, stage.options.clip)
        lr_factor = compute_lr_factor(step, stage.options.steps, stage.warmup_fraction)
        for group in self.optimizer.param_groups:
            group["lr"] = lr_factor * group["peak_lr"]
        self.optimizer.step()
        return loss.clone()

    def _build_backward_pass(self) -> BackwardPass:
        return BackwardPass(self.stage, self.stage.compute_loss, self.stage.uses_cuda_graph)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        options = self.stage.options
        backbone_parameters = set(self.stage.get_backbone_parameters())
        if options.optimizer == "muon":  # its `lr` is relative to a kernel's norm, so it suits no other parameter
            backbone_parameters = set(filter(is_kernel, self.parameters))
        grouped: dict[tuple[float, float], list[Tensor]] = {}
        for parameter in self.parameters:
            lr = options.lr if parameter in backbone_parameters else options.head_lr
            grouped.setdefault((lr, options.weight_decay if parameter.ndim > 1 else 0.0), []).append(parameter)
        groups = [{"params": group, "peak_lr": lr, "weight_decay": decay} for (lr, decay), group in grouped.items()]
        if options.optimizer == "muon":
            return Muon(groups)
        if options.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=0.9, nesterov=True)
        return torch.optim.AdamW(groups)


def compute_lr_factor(step: int, step_count: int, warmup_fraction: float) -> float:
    """Return the fraction of the peak learning rate at `step`: linear warm-up times cosine decay to zero."""
    warmup = min(1, (step + 1) / (warmup_fraction * step_count)) if warmup_fraction else 1
    return warmup * (1 + math.cos(math.pi * step / step_count)) / 2
