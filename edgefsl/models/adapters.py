"""Adapters: they turn a gallery's shots into extra inputs or new weights for a network. Most models have none.

Each kind is one subclass of `Adapter`. Its fields are the `adapter` object of model.json.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict, Field


class LastLayer(NamedTuple):
    """The linear classifier that an inner loop fits together with the network."""

    weight: np.ndarray
    center: np.ndarray  # (D,)


@dataclass(frozen=True)
class Adaptation:
    """What an adapter computes from one set of classes."""

    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # by graph input name
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)  # by initializer name
    last_layer: LastLayer | None = None

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Flatten to the array names under which galleries store an adaptation."""
        arrays = {f"inputs/{name}": array for name, array in self.inputs.items()}
        arrays |= {f"weights/{name}": array for name, array in self.weights.items()}
        if self.last_layer:
            arrays |= {"last_layer/weight": self.last_layer.weight, "last_layer/centre": self.last_layer.center}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Adaptation":
        """The inverse of `to_arrays`."""
        groups: dict[str, dict[str, np.ndarray]] = {"inputs": {}, "weights": {}, "last_layer": {}}
        for key, array in arrays.items():
            group_name, _, name = key.partition("/")
            groups[group_name][name] = array
        layer = groups["last_layer"]
        return cls(groups["inputs"], groups["weights"], LastLayer(layer["weight"], layer["centre"]) if layer else None)


# From images (N, size, size, 3) in class order and each class's shot count, to the adapted parameters and last layer.
InnerLoop = Callable[[np.ndarray, np.ndarray], tuple[dict[str, np.ndarray], LastLayer]]
InnerLoopLoader = Callable[[Path, "Adapter"], InnerLoop]  # the path is the model directory


class AdaptableNetwork(Protocol):
    """The operations that an adapter needs from a loaded model."""

    def compute_outputs(self, images: np.ndarray, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...

    def load_inner_loop(self) -> InnerLoop: ...


class Adapter(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    requires_inner_loop: ClassVar[bool] = False  # enrollment then needs torch, and the checkpoint
    replaces_weights: ClassVar[bool] = False  # initializers then keep their names, and each adaptation needs an engine
    has_per_class_inputs: ClassVar[bool] = False  # the first axis of each input is then the class

    kind: str
    inputs: tuple[tuple[str, Annotated[int, Field(ge=1, le=65536)]], ...] = ()  # names and widths, in layer order
    checkpoint_sha256: str | None = None  # of the checkpoint that the inner loop starts from

    @property
    def input_names(self) -> list[str]:
        return [name for name, _ in self.inputs]

    @property
    def output_names(self) -> list[str]:
        """The graph outputs that the adapter reads, other than the embedding."""
        return []

    @classmethod
    @abstractmethod
    def select_input_names(cls, state_names: Iterable[str]) -> list[str]:
        """Select the entries of a training method's task state that become graph inputs on export."""

    @abstractmethod
    def compute_adaptation(self, network: AdaptableNetwork, images: np.ndarray, shot_counts: np.ndarray) -> Adaptation:
        """Adapt to `images` (N, size, size, 3), which are in class order with `shot_counts` per class."""

    def build_neutral_inputs(self) -> dict[str, np.ndarray]:
        """Build the graph inputs of a network that is not adapted to any class."""
        return {name: np.zeros((1, width), np.float32) for name, width in self.inputs}


class PrototypeAdapter(Adapter):
    """Feature adaptation: each modulated layer takes the class means of its own channel means as an input."""

    has_per_class_inputs = True

    kind: Literal["prototypes"] = "prototypes"

    @property
    def output_names(self) -> list[str]:
        return [name.replace("prototypes", "means") for name in self.input_names]

    @classmethod
    def select_input_names(cls, state_names: Iterable[str]) -> list[str]:
        return [name for name in state_names if name.startswith("prototypes_")]

    def compute_adaptation(self, network: AdaptableNetwork, images: np.ndarray, shot_counts: np.ndarray) -> Adaptation:
        inputs, class_offsets = self.build_neutral_inputs(), np.cumsum(shot_counts) - shot_counts
        # One forward pass per layer, because a layer's means depend on the prototypes of the layers before it.
        for input_name, output_name in zip(self.input_names, self.output_names, strict=True):
            class_sums = np.add.reduceat(network.compute_outputs(images, inputs)[output_name], class_offsets)
            inputs[input_name] = (class_sums / shot_counts[:, None]).astype(np.float32)  # (classes, channels)
        return Adaptation(inputs=inputs)


class ContextAdapter(Adapter):
    """CAVIA: the inner loop fits a context vector, which the graph takes as an input."""

    requires_inner_loop = True

    kind: Literal["context"] = "context"

    @classmethod
    def select_input_names(cls, state_names: Iterable[str]) -> list[str]:
        return [name for name in state_names if name == "context"]

    def compute_adaptation(self, network: AdaptableNetwork, images: np.ndarray, shot_counts: np.ndarray) -> Adaptation:
        parameters, last_layer = network.load_inner_loop()(images, shot_counts)
        return Adaptation(inputs={name: parameters[name][None] for name in self.input_names}, last_layer=last_layer)


class WeightsAdapter(Adapter):
    """MAML: the inner loop fits the network's weights, which replace the graph's initializers."""

    requires_inner_loop = True
    replaces_weights = True

    kind: Literal["weights"] = "weights"

    @classmethod
    def select_input_names(cls, state_names: Iterable[str]) -> list[str]:
        return []

    def compute_adaptation(self, network: AdaptableNetwork, images: np.ndarray, shot_counts: np.ndarray) -> Adaptation:
        parameters, last_layer = network.load_inner_loop()(images, shot_counts)
        return Adaptation(weights=parameters, last_layer=last_layer)


ADAPTERS: dict[str, type[Adapter]] = {
    "prototypes": PrototypeAdapter,
    "context": ContextAdapter,
    "weights": WeightsAdapter,
}


def parse_adapter(fields: object) -> object:
    """Validate the `adapter` object of model.json as the subclass that its `kind` names."""
    if not isinstance(fields, dict):
        return fields
    kind = fields.get("kind")
    if not isinstance(kind, str) or kind not in ADAPTERS:
        raise ValueError(f"expected kind to be one of {', '.join(ADAPTERS)}, got {kind!r}")
    return ADAPTERS[kind].model_validate(fields)
