"""The loaded proposal network, which maps a frame to predictions and features for each cell."""

import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from edgefsl.detection.head_fit import NetworkOutput
from edgefsl.detection.proposals import MAX_OVERLAP, Proposals, decode_proposals, suppress_duplicates
from edgefsl.engines.registry import ENGINES, choose_engine
from edgefsl.errors import ModelError
from edgefsl.graph.tensors import INPUT_NAME, MAX_DYNAMIC_SIDE, SIDE_ALIGNMENT
from edgefsl.imaging.preprocessing import resize_to_fit
from edgefsl.models.directory import read_model_directory
from edgefsl.models.manifest import Manifest
from edgefsl.models.pretrained import DETECTOR, DETECTOR_VARIABLE

OUTPUT_NAMES = ("predictions", "pyramid", "stride_8", "stride_16", "stride_32")
MIN_INPUT_SIZE, MAX_INPUT_SIZE = 320, MAX_DYNAMIC_SIDE  # the longer side, in pixels


def resolve_proposal_network(engine: str | None = None) -> tuple[bytes, Manifest]:
    """Return the graph variant that `engine` prefers, from the directory in DETECTOR_VARIABLE or else the package."""
    variant = ENGINES[engine].graph_variant if engine else "original"
    if not (directory := os.environ.get(DETECTOR_VARIABLE)):
        return DETECTOR.load_graph(variant)
    graph, manifest = read_model_directory(Path(directory).expanduser(), cpu=variant == "cpu_int8")
    if manifest.outputs != OUTPUT_NAMES:
        raise ModelError(
            f"{DETECTOR_VARIABLE}={directory}: expected a proposal network with the outputs {', '.join(OUTPUT_NAMES)}, "
            f"got {', '.join(manifest.output_names)}. Unset the variable to use the packaged one."
        )
    return graph, manifest


class ProposalNetwork:
    def __init__(self, graph: bytes, manifest: Manifest, engine: str) -> None:
        self.manifest, self.engine_name = manifest, engine
        self.engine = ENGINES[engine].open_engine(graph, manifest.limits)

    @classmethod
    def load(cls, engine: str = "auto") -> "ProposalNetwork":
        engine = engine if engine in ENGINES else choose_engine(engine)
        return cls(*resolve_proposal_network(engine), engine)

    def compute_output(self, image: np.ndarray) -> NetworkOutput:
        """Run on `image`, whose sides are at most MAX_INPUT_SIZE. It is padded at the right and the bottom."""
        row_padding, column_padding = (-length % SIDE_ALIGNMENT for length in image.shape[:2])
        padded = cv2.copyMakeBorder(
            image, 0, row_padding, 0, column_padding, cv2.BORDER_CONSTANT, value=cv2.mean(image)
        )
        outputs = self.engine.run({INPUT_NAME: padded[None]})
        predictions, *feature_maps = (outputs[name][0] for name in OUTPUT_NAMES)
        return NetworkOutput(predictions, feature_maps)

    def propose_boxes(
        self,
        frame: np.ndarray,
        input_sizes: Sequence[int],
        residual: np.ndarray | None = None,
        keep_nested: bool = False,
    ) -> Proposals:
        """Return distinct proposals in the pixels of `frame`, which is resized to each longer side in `input_sizes`.

        `residual` is a refit of the last layer. Without it, the proposals are class-agnostic.
        """
        parts = []
        for input_size in input_sizes:
            image = resize_to_fit(frame, input_size, input_size)
            output = self.compute_output(image)
            predictions = output.predictions if residual is None else output.apply_residual(residual)
            proposals = decode_proposals(predictions, (image.shape[1], image.shape[0]))
            scales = np.tile(np.divide(frame.shape[1::-1], image.shape[1::-1]), 2).astype(np.float32)
            parts.append(Proposals(proposals.boxes * scales, proposals.objectness))
        merged = Proposals.merge_proposals(parts)
        return merged[suppress_duplicates(merged.boxes, np.inf if keep_nested else MAX_OVERLAP)]
