"""The proposal network as a model directory, and as the files that the package ships.

python -m edgefsl.export.from_torch.detector DIRECTORY   # package the model directory that `edgefsl train` wrote

After packaging, give DETECTOR a new `version` and `cache_key`.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
import safetensors.torch

from edgefsl.datasets.synthetic.scenes import Domain, load_assets
from edgefsl.engines.limits import EngineLimits
from edgefsl.export.from_torch.graph import convert_to_onnx
from edgefsl.export.from_torch.pretrained import describe_sources, remove_weights, write_graph_assets
from edgefsl.graph.editing import simplify_graph
from edgefsl.graph.int8_cpu import quantize_for_cpu
from edgefsl.models.channel_ranges import measure_channel_ranges, serialize_ranges
from edgefsl.models.directory import read_model_directory, write_model_directory
from edgefsl.models.manifest import ModelMetadata
from edgefsl.models.pretrained import DETECTOR, RANGES_SUFFIX, WEIGHTS_SUFFIX
from edgefsl.models.proposal_network import MAX_INPUT_SIZE, MIN_INPUT_SIZE, OUTPUT_NAMES
from edgefsl.networks.proposal import ProposalModel

HEAD_FILE, RANGES_FILE = "head.safetensors", "model.ranges"
_CALIBRATION_SCENE_COUNT = 100


def convert_proposal_model(network: ProposalModel) -> onnx.ModelProto:
    return convert_to_onnx(network, MIN_INPUT_SIZE, output_names=OUTPUT_NAMES, has_dynamic_size=True)


def write_detector_directory(directory: Path, network: ProposalModel, data_directory: Path) -> None:
    """Write the graph in FP32 and in INT8, calibrated on synthetic scenes, and the files that packaging needs."""
    network.head.half().float()  # the package stores the weights in FP16
    model, assets = simplify_graph(convert_proposal_model(network)), load_assets(data_directory)
    rng = np.random.default_rng(0)
    images = (Domain(assets, MIN_INPUT_SIZE, rng).render_scene().image for _ in range(_CALIBRATION_SCENE_COUNT))
    ranges = measure_channel_ranges(model.SerializeToString(), images)
    metadata = ModelMetadata(
        name=DETECTOR.name,
        credit=f"Weights: {describe_sources(DETECTOR)}. Head trained on synthetic scenes.",
        input_size=MAX_INPUT_SIZE,
        centre=[0.0],  # it has no embedding
        limits=EngineLimits(batch=1),
    )
    cpu_graph = quantize_for_cpu(model, ranges).SerializeToString()
    write_model_directory(directory, model.SerializeToString(), metadata, cpu_graph=cpu_graph)
    weights = network.head.state_dict(prefix="head.")
    arrays = {name: np.ascontiguousarray(tensor.numpy(), np.float16) for name, tensor in weights.items() if tensor.ndim}
    (directory / HEAD_FILE).write_bytes(safetensors.numpy.save(arrays))
    (directory / RANGES_FILE).write_bytes(serialize_ranges(ranges))


def load_proposal_model(head_path: Path) -> ProposalModel:
    network = ProposalModel()
    network.load_state_dict(network.state_dict() | safetensors.torch.load_file(head_path))
    return network.eval()


def write_package_assets(directory: Path) -> None:
    shutil.copyfile(directory / HEAD_FILE, DETECTOR.get_asset_path(WEIGHTS_SUFFIX))
    shutil.copyfile(directory / RANGES_FILE, DETECTOR.get_asset_path(RANGES_SUFFIX))
    model = convert_proposal_model(load_proposal_model(directory / HEAD_FILE))
    write_graph_assets(DETECTOR, remove_weights(model), read_model_directory(directory)[1])


if __name__ == "__main__":
    write_package_assets(Path(sys.argv[1]))
