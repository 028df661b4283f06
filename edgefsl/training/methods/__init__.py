"""The few-shot methods, one per file. An entry in `METHODS` is enough to train, evaluate and export a method."""

from typing import TYPE_CHECKING

from edgefsl.networks.backbones import BackboneConfig, build_backbone
from edgefsl.training.methods.base import Method
from edgefsl.training.methods.baseline import Baseline
from edgefsl.training.methods.cavia import Cavia
from edgefsl.training.methods.feature_adaptation import InnerAttention, InnerGraph, ProtoAttention, ProtoGraph
from edgefsl.training.methods.maml import Maml
from edgefsl.training.methods.matching import MatchingNetwork
from edgefsl.training.methods.protonet import ProtoNet
from edgefsl.training.methods.siamese_pairs import SiamesePairs
from edgefsl.training.methods.siamese_triplet import SiameseTriplet

if TYPE_CHECKING:
    from edgefsl.training.recipe import Recipe

METHODS: dict[str, type[Method]] = {
    "protonet": ProtoNet,
    "siamese-pairs": SiamesePairs,
    "siamese-triplet": SiameseTriplet,
    "matching": MatchingNetwork,
    "baseline": Baseline,
    "maml": Maml,
    "cavia": Cavia,
    "inner-attention": InnerAttention,
    "inner-graph": InnerGraph,
    "proto-attention": ProtoAttention,
    "proto-graph": ProtoGraph,
}


def build_method(recipe: "Recipe", download: bool = True) -> Method:
    """Build the method of `recipe`. With `download=False` all weights are random, for a checkpoint to replace."""
    options = recipe.backbone
    config = BackboneConfig(recipe.data.size, options.pretrained and download, options.width, options.pooling)
    backbone = build_backbone(options.name, config)
    if options.frozen_layers:
        backbone.freeze_layers(options.frozen_layers)
    return METHODS[recipe.method.name](backbone, recipe.method)
