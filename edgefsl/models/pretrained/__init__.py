"""The pretrained models. Each ships as a graph without weights, which first use fills from its publishers' files.

The package holds only the weights trained here (a projection, or the detector's head) and the activation ranges for
INT8. The FP32 graph is cached, and every other variant is derived from it without a download.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from edgefsl.engines.base import GraphVariant
from edgefsl.errors import ModelError
from edgefsl.filesystem import CACHE_ADVICE, get_cache_directory
from edgefsl.models.directory import MANIFEST_FILE, read_model_directory, write_model_directory
from edgefsl.models.manifest import Manifest, ModelMetadata, build_manifest
from edgefsl.models.pretrained.hub_weights import DINO, MOBILENET, HubWeights, NoNetworkError

DEFAULT_MODEL = "fast"
DETECTOR_VARIABLE = "EDGEFSL_DETECTOR"  # a model directory that replaces the packaged proposal network
GRAPH_SUFFIX = ".onnx"
METADATA_SUFFIX = ".json"
WEIGHTS_SUFFIX = ".safetensors"
RANGES_SUFFIX = ".ranges"


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedModel:
    name: str
    version: int  # increment it when `sources`, the graph, the metadata or the packaged weights change
    cache_key: str  # the directory name of this version; changing it takes the model from devices with no network
    sources: tuple[HubWeights, ...]
    quantization_version: int | None = None  # of its INT8 graph for CPUs, if any; increment it when that graph changes
    directory_syntax: str = "--model {}"  # how a user selects a model directory in its place

    @property
    def cache_directory(self) -> Path:
        """The model directory of the FP32 graph."""
        return get_cache_directory() / "models" / self.cache_key

    def get_asset_path(self, suffix: str) -> Path:
        return Path(__file__).with_name(self.name + suffix)

    def load_graph(self, variant: GraphVariant = "original") -> tuple[bytes, Manifest]:
        """Return `variant` of the graph, or the original if there is no such variant, with its manifest.

        A graph that is missing from the cache, or damaged there, is built and cached.
        """
        if variant == "fp16":
            return self._load_derived_graph("fp16", self._build_fp16_files)
        if variant == "cpu_int8" and self.quantization_version:
            return self._load_derived_graph(f"int8-v{self.quantization_version}", self._build_int8_files)
        if cached := _read_cached_graph(self.cache_directory):
            return cached
        graph, metadata = self.build_graph()
        try:
            write_model_directory(self.cache_directory, graph, metadata)
        except OSError as error:
            raise ModelError(
                f"cannot write the model to {self.cache_directory}: {error.strerror}. {CACHE_ADVICE}"
            ) from None
        return read_model_directory(self.cache_directory)

    def write_directory(self, directory: Path, graph: bytes, metadata: ModelMetadata) -> None:
        """Write a model directory of `graph`, this network in FP32 with any projection, and of its INT8 variant."""
        cpu_graph = self._quantize_graph(graph) if self.quantization_version else None
        write_model_directory(directory, graph, metadata, cpu_graph=cpu_graph)

    def build_graph(self) -> tuple[bytes, ModelMetadata]:
        """Fill the packaged graph with the packaged and the published weights, which may need a download."""
        import onnx

        from edgefsl.graph.editing import simplify_graph

        tensors = safetensors.numpy.load_file(self.get_asset_path(WEIGHTS_SUFFIX))
        try:
            for source in self.sources:
                tensors |= {source.prefix + name: tensor for name, tensor in source.load_tensors().items()}
        except NoNetworkError as error:
            usage = self.directory_syntax.format(f"{self.name}-model")
            raise ModelError(
                f"the model '{self.name}' is not on this machine, and {error}.\n"
                f"With no network here, run `edgefsl download {self.name} --out {self.name}-model` on a machine "
                f"that has one. Copy that model directory over, and pass it as `{usage}`, "
                f"or put its files in {self.cache_directory}"
            ) from error
        model = onnx.load(self.get_asset_path(GRAPH_SUFFIX))
        for initializer in model.graph.initializer:
            initializer.raw_data = tensors.pop(initializer.name).astype("<f4").tobytes()
        return simplify_graph(model).SerializeToString(), self.read_metadata()

    def read_metadata(self) -> ModelMetadata:
        return ModelMetadata.model_validate_json(self.get_asset_path(METADATA_SUFFIX).read_bytes())

    def _load_derived_graph(
        self, suffix: str, build_files: Callable[[], tuple[bytes, ModelMetadata, bytes | None]]
    ) -> tuple[bytes, Manifest]:
        """Load the model directory `<cache_key>-<suffix>`. `build_files` returns its graph, metadata and CPU graph."""
        directory = self.cache_directory.with_name(f"{self.cache_key}-{suffix}")
        if cached := _read_cached_graph(directory, cpu=True):
            return cached
        graph, metadata, cpu_graph = build_files()
        try:
            write_model_directory(directory, graph, metadata, cpu_graph=cpu_graph)
        except OSError as error:
            log.warning(
                "Cannot write %s (%s), so each start converts the model again. %s",
                directory,
                error.strerror,
                CACHE_ADVICE,
            )
        manifest = build_manifest(graph, metadata, cpu_graph)
        return (cpu_graph, manifest.describe_cpu_graph()) if cpu_graph else (graph, manifest)

    def _build_fp16_files(self) -> tuple[bytes, ModelMetadata, None]:
        import onnx

        from edgefsl.graph.fp16 import convert_to_fp16

        graph, manifest = self.load_graph()
        fp16_graph = convert_to_fp16(onnx.load_from_string(graph)).SerializeToString()
        return fp16_graph, manifest.model_copy(update={"precision": "fp16"}), None

    def _build_int8_files(self) -> tuple[bytes, ModelMetadata, bytes]:
        graph, manifest = self.load_graph()
        return graph, manifest, self._quantize_graph(graph)

    def _quantize_graph(self, graph: bytes) -> bytes:
        import onnx

        from edgefsl.graph.int8_cpu import quantize_for_cpu
        from edgefsl.models.channel_ranges import read_ranges

        ranges = read_ranges(self.get_asset_path(RANGES_SUFFIX))
        return quantize_for_cpu(onnx.load_from_string(graph), ranges).SerializeToString()


def _read_cached_graph(directory: Path, cpu: bool = False) -> tuple[bytes, Manifest] | None:
    """Return None if `directory` is missing or damaged."""
    try:
        return read_model_directory(directory, cpu)
    except ModelError as error:
        if (directory / MANIFEST_FILE).exists():
            log.warning("%s Rebuilding the model.", error)
        return None


PRETRAINED_MODELS = {
    "fast": PretrainedModel(
        "fast", version=1, cache_key="fast-e1d6ff79fd", sources=(MOBILENET,), quantization_version=2
    ),
    "accurate": PretrainedModel("accurate", version=1, cache_key="accurate-18d1a3d40e", sources=(MOBILENET, DINO)),
}
DETECTOR = PretrainedModel(
    "detector",
    version=1,
    cache_key="detector-eefaa7e6f2",
    sources=(MOBILENET,),
    quantization_version=1,
    directory_syntax=DETECTOR_VARIABLE + "={}",
)
