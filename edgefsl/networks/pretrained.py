"""A pretrained model's network, with its published and its packaged weights."""

import safetensors.torch

from edgefsl.models.pretrained import PRETRAINED_MODELS, WEIGHTS_SUFFIX
from edgefsl.networks.backbones import BackboneConfig, build_backbone
from edgefsl.networks.backbones.pretrained import PRETRAINED_INPUT_SIZE
from edgefsl.networks.heads import ProjectedBackbone

PROJECTION_KEY = "projection"


def load_pretrained_network(name: str) -> ProjectedBackbone:
    projection = safetensors.torch.load_file(PRETRAINED_MODELS[name].get_asset_path(WEIGHTS_SUFFIX))[PROJECTION_KEY]
    backbone = build_backbone(name, BackboneConfig(PRETRAINED_INPUT_SIZE, pretrained=True))
    return ProjectedBackbone(backbone, projection.float()).eval()
