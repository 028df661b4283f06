"""Export of a trained method: its graph, its matcher and, if embeddings depend on the gallery, its adapter."""

import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from edgefsl.errors import ModelError
from edgefsl.export.from_torch.graph import convert_to_onnx
from edgefsl.export.from_torch.inner_loop import fit_task
from edgefsl.export.pipeline import VERIFICATION_IMAGE_COUNT, ExportGraph
from edgefsl.graph.splicing import add_normalized_embedding_output
from edgefsl.graph.tensors import INPUT_NAME, OUTPUT_NAME
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.matchers.classifier import check_matcher
from edgefsl.matchers.config import MatcherConfig
from edgefsl.matchers.support import l2_normalize
from edgefsl.models.adapters import ADAPTERS, Adapter
from edgefsl.models.manifest import TrainingProvenance
from edgefsl.networks.backbones import Backbone
from edgefsl.networks.backbones.from_timm import TimmBackbone
from edgefsl.training.checkpoint import Checkpoint
from edgefsl.training.methods.base import Method
from edgefsl.training.methods.maml import BACKBONE_PREFIX

# These networks separate similar classes less well than the pretrained models, so their open-set score is stricter.
_UNKNOWN_MEDIAN = -0.3


class _EmbeddingNetwork(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone  # so the initializer names match MAML's task state

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return (self.backbone(image),)


class _AdaptiveEmbeddingNetwork(nn.Module):
    """Outputs the embeddings under one task's state, and the channel means at every modulated layer."""

    def __init__(self, method: Method, adapter: Adapter) -> None:
        super().__init__()
        self.method, self.adapter = method, adapter

    def forward(self, image: Tensor, *extra_inputs: Tensor) -> tuple[Tensor, ...]:
        means: list[Tensor] = []
        with ExitStack() as hooks:
            for modulator in getattr(self.method, "modulators", {}).values():
                hooks.enter_context(
                    modulator.register_forward_pre_hook(lambda _, arguments: means.append(arguments[0]))
                )
            state = {
                name: tensor[None] if self.adapter.has_per_class_inputs else tensor  # (1 task, ...)
                for name, tensor in zip(self.adapter.input_names, extra_inputs, strict=True)
            }
            features = self.method.compute_embeddings(state, self.method.encode_images(image.float())[None])
        return tuple(tensor[0] for tensor in (features, *means))


def build_method_network(method: Method, adapter: Adapter | None) -> nn.Module:
    """Return a network from images and the inputs of `adapter` to the embeddings and the outputs that it reads."""
    if adapter and adapter.inputs:
        return _AdaptiveEmbeddingNetwork(method, adapter)
    return _EmbeddingNetwork(method.backbone)


def build_timm_network(name: str, input_size: int) -> nn.Module:
    return _EmbeddingNetwork(TimmBackbone(name, input_size, pretrained=True))


def export_checkpoint(path: Path, opset: int) -> ExportGraph:
    checkpoint = Checkpoint.load(path)
    method, recipe, metadata = checkpoint.method, checkpoint.recipe, checkpoint.metadata
    name, images = recipe.method.name, generate_synthetic_images(VERIFICATION_IMAGE_COUNT, recipe.data.size)
    if method.matcher is None:
        raise ModelError(
            f"method {name} cannot be exported: set `matcher` on {type(method).__name__} to a matcher name."
        )
    adapter, checkpoint_bytes = None, None
    extra_inputs: dict[str, Tensor] = {}
    if method.adapter_kind:
        adapter, extra_inputs, checkpoint_bytes = _build_adapter(ADAPTERS[method.adapter_kind], method, images, path)
    network = build_method_network(method, adapter)

    origin = TrainingProvenance(
        method=name,
        seen_classes=sorted({*metadata.trained_on, *metadata.validated_on}),
        protocol=recipe.data.protocol,
        seed=recipe.seed,
    )
    head = MatcherConfig(**method.get_matcher_parameters(), gate_views=False, stranger_median=_UNKNOWN_MEDIAN)
    matcher = check_matcher(metadata.matcher or method.matcher)
    fields = {"name": path.stem, "matcher": matcher, "head": head, "adapter": adapter, "origin": origin}
    if recipe.backbone.name == "conv4":
        fields["centre"] = _estimate_conv4_center(method, network, adapter, recipe.data.size)
    export_graph = _trace_network(
        network, images, extra_inputs, fields, opset, method.requires_unit_embeddings, checkpoint_bytes
    )
    if adapter and adapter.replaces_weights:
        adapted_names = {
            BACKBONE_PREFIX + key for key, weight in method.backbone.named_parameters() if weight.requires_grad
        }
        if missing_names := adapted_names - {initializer.name for initializer in export_graph.graph.graph.initializer}:
            raise ModelError(
                f"{name} must replace {min(missing_names)}, but the exporter merged it with an equal weight."
            )
    return export_graph


def _build_adapter(
    adapter_class: type[Adapter], method: Method, images: np.ndarray, checkpoint_path: Path
) -> tuple[Adapter, dict[str, Tensor], bytes | None]:
    """Return the adapter, examples of its inputs for a task of 3 classes, and the checkpoint if it requires one."""
    state = fit_task(method, images[:4], np.array([1, 1, 2]))
    example_inputs = {
        name: (state[name][0] if adapter_class.has_per_class_inputs else state[name]).detach()  # (classes or 1, width)
        for name in adapter_class.select_input_names(state)
    }
    checkpoint = checkpoint_path.read_bytes() if adapter_class.requires_inner_loop else None
    fields = {
        "inputs": [(name, tensor.shape[1]) for name, tensor in example_inputs.items()],
        "checkpoint_sha256": hashlib.sha256(checkpoint).hexdigest() if checkpoint else None,
    }
    return adapter_class.model_validate(fields), example_inputs, checkpoint


def export_timm_model(name: str, input_size: int | None, opset: int) -> ExportGraph:
    config = timm.get_pretrained_cfg(name.partition(".")[0]) if timm.is_model(name) else None
    input_size = input_size or (config.input_size[-1] if config else 224)
    fields = {"name": name, "credit": f"Weights: timm's {name}, under the license on its model card."}
    return _trace_network(
        build_timm_network(name, input_size),
        generate_synthetic_images(VERIFICATION_IMAGE_COUNT, input_size),
        {},
        fields,
        opset,
        normalize=True,
    )


@torch.no_grad()
def _estimate_conv4_center(method: Method, network: nn.Module, adapter: Adapter | None, input_size: int) -> list[float]:
    """Conv-4 ends in BatchNorm, so its mean training embedding is near zero, plus the modulators' mean offset."""
    images = torch.from_numpy(generate_synthetic_images(32, input_size))
    neutral_inputs = adapter.build_neutral_inputs() if adapter else {}
    modulated = network(images, *map(torch.from_numpy, neutral_inputs.values()))[0]
    return (modulated - method.backbone(images)).mean(dim=0).tolist()


def _trace_network(
    network: nn.Module,
    images: np.ndarray,
    extra_inputs: dict[str, Tensor],
    fields: dict[str, Any],
    opset: int,
    normalize: bool,
    checkpoint: bytes | None = None,
) -> ExportGraph:
    adapter: Adapter | None = fields.get("adapter")
    per_class_inputs = adapter.input_names if adapter and adapter.has_per_class_inputs else []
    outputs = ["features" if normalize else OUTPUT_NAME, *(adapter.output_names if adapter else [])]
    with torch.no_grad():
        results = network.eval()(torch.from_numpy(images), *extra_inputs.values())
    expected = dict(zip([OUTPUT_NAME, *outputs[1:]], (tensor.numpy() for tensor in results), strict=True))
    # Tracing and verification use different batch sizes and class counts, which exposes an axis traced as constant.
    examples = {name: tensor[:2] for name, tensor in extra_inputs.items()}
    graph = convert_to_onnx(network, images.shape[1], examples, per_class_inputs, outputs, opset)
    if normalize:
        add_normalized_embedding_output(graph, "features")
        expected[OUTPUT_NAME] = l2_normalize(expected[OUTPUT_NAME])
    inputs = {INPUT_NAME: images} | {name: tensor.numpy() for name, tensor in extra_inputs.items()}
    return ExportGraph(graph, fields | {"input_size": images.shape[1]}, inputs, expected, "torch", checkpoint)
