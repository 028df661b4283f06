"""A pretrained model's network as a model directory, and as the files that the package ships.

python -m edgefsl.export.from_torch.pretrained DIRECTORY   # package the model directory that `edgefsl train` wrote

After packaging, give the model a new `version` and `cache_key` in PRETRAINED_MODELS.
"""

import sys
from pathlib import Path

import onnx
import safetensors.numpy

from edgefsl.export.from_torch.graph import convert_to_onnx
from edgefsl.graph.editing import simplify_graph
from edgefsl.models.directory import read_model_directory
from edgefsl.models.manifest import Manifest, ModelMetadata
from edgefsl.models.pretrained import GRAPH_SUFFIX, METADATA_SUFFIX, PRETRAINED_MODELS, WEIGHTS_SUFFIX, PretrainedModel
from edgefsl.networks.backbones.pretrained import PRETRAINED_INPUT_SIZE
from edgefsl.networks.heads import ProjectedBackbone
from edgefsl.networks.pretrained import PROJECTION_KEY, load_pretrained_network
from edgefsl.training.projection.pipeline import ProjectionResult
from edgefsl.training.projection.recipe import ProjectionRecipe


def export_weightless_graph(network: ProjectedBackbone) -> onnx.ModelProto:
    return remove_weights(convert_to_onnx(network, PRETRAINED_INPUT_SIZE))


def remove_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    for initializer in model.graph.initializer:
        initializer.ClearField("raw_data")
    model.producer_version = ""
    return model


def describe_sources(pretrained_model: PretrainedModel) -> str:
    return "; ".join(f"{source.repository}, {source.credit}" for source in pretrained_model.sources)


def write_trained_model(directory: Path, recipe: ProjectionRecipe, result: ProjectionResult) -> None:
    credits = describe_sources(PRETRAINED_MODELS[recipe.model])
    metadata = ModelMetadata(
        name=recipe.model,
        credit=f"Weights: {credits}. Matcher meta-trained on {Path(recipe.data).absolute().name}.",
        input_size=PRETRAINED_INPUT_SIZE,
        centre=[round(value, 5) for value in result.center.tolist()],
        head=result.head,
    )
    graph = simplify_graph(convert_to_onnx(result.network, PRETRAINED_INPUT_SIZE)).SerializeToString()
    PRETRAINED_MODELS[recipe.model].write_directory(directory, graph, metadata)


def write_package_assets(directory: Path) -> None:
    graph, manifest = read_model_directory(directory)
    pretrained_model, weights = PRETRAINED_MODELS[manifest.name], onnx.load_from_string(graph).graph.initializer
    (projection,) = (onnx.numpy_helper.to_array(weight) for weight in weights if weight.name == PROJECTION_KEY)
    pretrained_model.get_asset_path(WEIGHTS_SUFFIX).write_bytes(
        safetensors.numpy.save({PROJECTION_KEY: projection.astype("float16")})
    )
    write_graph_assets(
        pretrained_model, export_weightless_graph(load_pretrained_network(pretrained_model.name)), manifest
    )


def write_graph_assets(
    pretrained_model: PretrainedModel, weightless_graph: onnx.ModelProto, manifest: Manifest
) -> None:
    pretrained_model.get_asset_path(GRAPH_SUFFIX).write_bytes(weightless_graph.SerializeToString())
    fields = manifest.model_dump_json(include=set(ModelMetadata.model_fields), exclude_defaults=True)
    pretrained_model.get_asset_path(METADATA_SUFFIX).write_text(fields + "\n")


if __name__ == "__main__":
    write_package_assets(Path(sys.argv[1]))
