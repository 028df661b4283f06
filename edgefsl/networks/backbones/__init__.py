"""The backbone registry. A name that is not in `BACKBONES` is a timm model."""

from collections.abc import Callable
from dataclasses import dataclass

from edgefsl.networks.backbones.base import Backbone
from edgefsl.networks.backbones.from_timm import TimmBackbone
from edgefsl.networks.backbones.pretrained import PretrainedBackbone
from edgefsl.networks.backbones.stacked import build_conv4, build_resnet12


@dataclass(frozen=True)
class BackboneConfig:
    input_size: int
    pretrained: bool = False  # download the published weights; otherwise they are random
    width: int = 64  # this and `pooling` apply to conv4 and resnet12
    pooling: str = "flatten"


BACKBONES: dict[str, Callable[[BackboneConfig], Backbone]] = {
    "conv4": lambda config: build_conv4(config.width, config.input_size, config.pooling),
    "resnet12": lambda config: build_resnet12(config.width, config.input_size, config.pooling),
    "fast": lambda config: PretrainedBackbone(config.input_size, config.pretrained, with_dino=False),
    "accurate": lambda config: PretrainedBackbone(config.input_size, config.pretrained, with_dino=True),
}


def build_backbone(name: str, config: BackboneConfig) -> Backbone:
    """Return the backbone `name`, in evaluation mode."""
    backbone = (
        BACKBONES[name](config) if name in BACKBONES else TimmBackbone(name, config.input_size, config.pretrained)
    )
    return backbone.eval()
