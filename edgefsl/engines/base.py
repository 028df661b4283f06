"""The engine protocol: named arrays in, named arrays out."""

from collections.abc import Mapping
from typing import Literal, Protocol

import numpy as np

# "cpu_int8" uses operators that only ONNX Runtime has. A model without the requested variant provides the original.
GraphVariant = Literal["original", "fp16", "cpu_int8"]


class Engine(Protocol):
    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return every output of the graph. Thread-safe."""
