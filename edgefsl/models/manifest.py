"""The schema of model.json."""

import hashlib
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, model_validator

from edgefsl.engines.limits import EngineLimits
from edgefsl.graph.tensors import OUTPUT_NAME, Precision
from edgefsl.matchers.config import MatcherConfig
from edgefsl.models.adapters import Adapter, parse_adapter

FORMAT_VERSION = 3  # formats 1 and 2 have no `outputs`, and format 1 has no `cpu_sha256`


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class TrainingProvenance(_Section):
    """The training setup, so that `evaluate` tests a model directory on the same classes as its checkpoint."""

    method: str
    seen_classes: list[str]
    protocol: Literal["standard", "lake"]
    seed: int


class ModelMetadata(_Section):
    """The keys of a manifest that its author sets. `Manifest` adds those that are derived from the graph."""

    name: str
    credit: str = ""
    input_size: int = Field(ge=8, le=2048)
    preprocessing: Literal["squash-bgr-uint8"] = "squash-bgr-uint8"
    matcher: str = "whitened"
    centre: list[FiniteFloat] = Field(min_length=1)  # the mean embedding of unrelated images
    head: MatcherConfig = MatcherConfig()
    adapter: Annotated[Adapter | None, BeforeValidator(parse_adapter)] = None
    precision: Precision = "fp32"
    limits: EngineLimits = EngineLimits()
    origin: TrainingProvenance | None = None

    @property
    def has_adapted_weights(self) -> bool:
        """Whether enrollment replaces the graph's initializers, which must then keep their names."""
        return self.adapter is not None and self.adapter.replaces_weights

    @model_validator(mode="after")
    def _validate_pair_weights(self) -> "ModelMetadata":
        pair_weights = self.head.pair_weights
        if pair_weights is not None and len(pair_weights) != len(self.centre):
            raise ValueError(
                f"expected {len(self.centre)} values in head.pair_weights, as in centre, got {len(pair_weights)}"
            )
        return self


class Manifest(ModelMetadata):
    format_version: int
    outputs: tuple[str, ...] = ()  # the names of the graph's outputs
    sha256: str  # of model.onnx
    cpu_sha256: str | None = None  # of model.cpu.onnx, if the directory has one

    @property
    def output_names(self) -> list[str]:
        """The outputs that the graph must have: the embedding, those that the adapter reads, and `outputs`."""
        adapter_outputs = self.adapter.output_names if self.adapter else []
        return list(dict.fromkeys([OUTPUT_NAME, *adapter_outputs, *self.outputs]))

    def describe_cpu_graph(self) -> "Manifest":
        """Return a copy whose `sha256` and `precision` are those of model.cpu.onnx."""
        return self.model_copy(update={"sha256": self.cpu_sha256, "precision": "int8"})


def build_manifest(graph: bytes, metadata: ModelMetadata, cpu_graph: bytes | None = None) -> Manifest:
    import onnx

    return Manifest(
        format_version=FORMAT_VERSION,
        outputs=tuple(output.name for output in onnx.load_from_string(graph).graph.output),
        sha256=hashlib.sha256(graph).hexdigest(),
        cpu_sha256=hashlib.sha256(cpu_graph).hexdigest() if cpu_graph else None,
        **{name: getattr(metadata, name) for name in ModelMetadata.model_fields},
    )
