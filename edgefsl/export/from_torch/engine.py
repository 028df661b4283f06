"""An engine that runs the torch network a model was exported from, as a baseline for benchmarks."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from edgefsl.export.from_torch import methods
from edgefsl.export.pipeline import TIMM_PREFIX
from edgefsl.graph.tensors import INPUT_NAME, OUTPUT_NAME
from edgefsl.matchers.support import l2_normalize
from edgefsl.models.manifest import Manifest
from edgefsl.models.pretrained import PRETRAINED_MODELS
from edgefsl.networks.pretrained import load_pretrained_network
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.devices import move_to_device


@dataclass(frozen=True)
class TorchEngine:
    network: torch.nn.Module
    input_names: Sequence[str]  # in the order of the network's arguments
    output_names: Sequence[str]  # in the order of its results
    normalize: bool
    device: torch.device
    lock: threading.Lock = field(default_factory=threading.Lock)  # forward hooks are not thread-safe

    @torch.inference_mode()
    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        tensors = [torch.tensor(inputs[name], device=self.device) for name in self.input_names]
        with self.lock:
            results = self.network(*tensors)
        arrays = [tensor.cpu().numpy() for tensor in (results if isinstance(results, tuple) else [results])]
        outputs = dict(zip(self.output_names, arrays, strict=True))
        return outputs | {OUTPUT_NAME: l2_normalize(outputs[OUTPUT_NAME])} if self.normalize else outputs


def load_torch_engine(source: str, manifest: Manifest, device: str) -> TorchEngine:
    """Load `source` (a pretrained model, timm:NAME or a checkpoint); `manifest` describes its exported model."""
    adapter = manifest.adapter
    input_names = [INPUT_NAME, *(adapter.input_names if adapter else [])]
    output_names = [OUTPUT_NAME, *(adapter.output_names if adapter else [])]
    network: torch.nn.Module
    if source in PRETRAINED_MODELS:
        network, normalize = load_pretrained_network(source), False
    elif source.startswith(TIMM_PREFIX):
        network, normalize = methods.build_timm_network(source.removeprefix(TIMM_PREFIX), manifest.input_size), True
    else:
        method = Checkpoint.load(Path(source).expanduser()).method
        network, normalize = methods.build_method_network(method, adapter), method.requires_unit_embeddings
    move_to_device(network.eval(), torch.device(device))
    return TorchEngine(network, input_names, output_names, normalize, torch.device(device))
