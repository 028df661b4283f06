"""Any timm model as a backbone. Its layers are the stages that timm lists in `feature_info`."""

from typing import Any

import timm
from torch import Tensor

from edgefsl.errors import EdgeFSLError, InputError
from edgefsl.hub import clamp_hub_timeout
from edgefsl.networks.backbones.base import Backbone, Modulation, attach_modulation, skip_modulation


class TimmBackbone(Backbone):
    def __init__(self, name: str, input_size: int, pretrained: bool) -> None:
        model = _create_model(name, input_size, pretrained)
        super().__init__(input_size, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        self.model = model
        modules = dict(model.named_modules())
        stages = [stage for stage in getattr(model, "feature_info", []) if stage["module"] in modules]
        self.layer_names = [stage["module"] for stage in stages]
        try:
            outputs, embedding = self.trace_layer_outputs()
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"{name} cannot take images of {input_size} pixels ({error}). Change data.size.") from None
        self.feature_dim = embedding.shape[1]
        self.modulation_channels, self.layer_strides = [], []
        for layer, stage in enumerate(stages, 1):
            shape: Any = getattr(outputs.get(layer), "shape", ())
            is_feature_map = len(shape) == 4 and shape[1] == stage["num_chs"]
            self.modulation_channels.append(stage["num_chs"] if is_feature_map else None)
            self.layer_strides.append(stage["reduction"] if is_feature_map else None)

    def forward_features(self, inputs: Tensor, modulate: Modulation = skip_modulation, start_layer: int = 0) -> Tensor:
        with attach_modulation(self.model, self.layer_names, modulate):
            return self.model.forward_features(self.normalize_images(inputs))

    def forward_head(self, features: Tensor) -> Tensor:
        return self.model.forward_head(features).to(self.mean.dtype)


def _create_model(name: str, input_size: int, pretrained: bool) -> Any:
    if not timm.is_model(name):
        raise InputError(
            f"Unknown backbone {name!r}. Give conv4, resnet12, fast, accurate, or a name from timm.list_models()."
        )
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"Unknown backbone {name!r}: {error}") from None
    size_arguments: dict[str, Any] = {"img_size": input_size} if config and config.fixed_input_size else {}
    clamp_hub_timeout()
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **size_arguments)
    except Exception as error:  # the hub client, the network stack and the models raise unrelated exception types
        advice = " To train without a download, use --backbone conv4." if pretrained else ""
        raise EdgeFSLError(f"timm could not create {name}: {error}{advice}") from None
