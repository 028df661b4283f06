"""The frozen recognizer: model, matcher and threshold in one ONNX file, for programs that do not use Python."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgefsl.engines.comparison import compare_outputs
from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.errors import GalleryError, InputError, ModelError
from edgefsl.export.classifier_graph import add_classifier
from edgefsl.export.pipeline import VERIFICATION_IMAGE_COUNT, convert_for_profile
from edgefsl.export.profile import Profile
from edgefsl.filesystem import write_atomically
from edgefsl.gallery.schema import LEGACY_SOURCE_ID
from edgefsl.gallery.shots import decode_shot
from edgefsl.gallery.store import Gallery, GallerySnapshot
from edgefsl.graph.editing import remove_unused_nodes, replace_repeated_field
from edgefsl.graph.inspection import get_precision
from edgefsl.graph.lint import check_graph
from edgefsl.graph.tensors import INPUT_NAME, OUTPUT_NAME, Precision
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.matchers.classifier import Classifier
from edgefsl.recognizer import BaseRecognizer

FORMAT_VERSION = 1
_MAX_SCORE_ERROR, _SAMPLE_SHOT_COUNT = 0.01, 24


@dataclass(frozen=True)
class FrozenRecognizer:
    graph: onnx.ModelProto
    precision: Precision
    metadata: dict[str, Any]
    sample_images: np.ndarray  # (N, size, size, 3), on which the graph was verified
    sample_outputs: dict[str, np.ndarray]

    def write_file(self, output_path: Path) -> None:
        require_new_file(output_path)
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_bytes(self.graph.SerializeToString())


def require_new_file(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists. Name a new file, such as frozen.onnx.")


def freeze_gallery(recognizer: BaseRecognizer, profile: Profile | None) -> FrozenRecognizer:
    """Build the graph, and verify it against the NumPy classifier on a sample of the shots and on synthetic images.

    With a `profile`, the graph is portable: it uses the model's original network, never the INT8 one for CPUs.
    With None, it is the graph that `recognizer` runs, for ONNX Runtime only, and is neither converted nor linted.
    """
    fitted = recognizer.fit_fp32_classifier() if profile else recognizer.get_classifier()
    model, classifier, snapshot, threshold = fitted.model, fitted.classifier, fitted.snapshot, recognizer.threshold
    if classifier is None:
        raise GalleryError.create_empty_error(recognizer.gallery.path)
    frozen = onnx.load_from_string(model.graph)
    frozen.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in model.inputs.items())
    replace_repeated_field(frozen.graph.input, (tensor for tensor in frozen.graph.input if tensor.name == INPUT_NAME))
    replace_repeated_field(
        frozen.graph.output, (tensor for tensor in frozen.graph.output if tensor.name == OUTPUT_NAME)
    )
    replace_repeated_field(frozen.graph.value_info, [])
    frozen = convert_for_profile(frozen, profile) if profile else frozen

    images = _build_verification_images(recognizer.gallery, snapshot, model.input_size)
    precision, network_outputs = get_precision(frozen), OnnxEngine(frozen.SerializeToString()).run({INPUT_NAME: images})
    compare_outputs(
        network_outputs,
        {OUTPUT_NAME: model.embed_images(images)},
        precision,
        "the frozen network disagrees with the model",
    )

    add_classifier(frozen, classifier, threshold)
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.INT32, ["batch"]),
        helper.make_tensor_value_info("nearest", TensorProto.INT32, ["batch"]),
        helper.make_tensor_value_info("score", TensorProto.FLOAT, ["batch"]),
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", len(snapshot.classes)]),
    ]
    replace_repeated_field(frozen.graph.output, outputs)
    remove_unused_nodes(frozen)
    if profile:
        check_graph(frozen, profile.opset)
    sample_outputs = OnnxEngine(frozen.SerializeToString()).run({INPUT_NAME: images})
    _verify_predictions(sample_outputs, classifier, network_outputs[OUTPUT_NAME])

    metadata = {
        "edgefsl_frozen": FORMAT_VERSION,
        "names": list(snapshot.classes),
        "input_size": model.input_size,
        "preprocessing": model.manifest.preprocessing,
        "threshold": threshold,
        "precision": precision,
        "zones": _serialize_zones(snapshot),
        "credit": model.manifest.credit,
        "id": hashlib.sha256(frozen.SerializeToString()).hexdigest(),
    }
    helper.set_model_props(frozen, {key: json.dumps(value) for key, value in metadata.items()})
    return FrozenRecognizer(frozen, precision, metadata, images, sample_outputs)


def _serialize_zones(snapshot: GallerySnapshot) -> list[dict[str, Any]]:
    """Sort by name. A zone from a format 1 gallery has no `source` key, as in a frozen file of release 0.2.0."""
    return [
        asdict(stored.zone) | ({} if stored.source_id == LEGACY_SOURCE_ID else {"source": stored.source_id})
        for stored in sorted(snapshot.stored_zones, key=lambda stored: stored.zone.name)
    ]


def _build_verification_images(gallery: Gallery, snapshot: GallerySnapshot, size: int) -> np.ndarray:
    """Return up to _SAMPLE_SHOT_COUNT shots followed by synthetic images, of shape (N, size, size, 3)."""
    step = math.ceil(len(snapshot.shots) / _SAMPLE_SHOT_COUNT)
    jpegs = (gallery.read_shot_image(shot.id) for shot in snapshot.shots[::step])
    shots = (resize_to_square(decode_shot(jpeg), size) for jpeg in jpegs if jpeg)
    return np.array([*shots, *generate_synthetic_images(VERIFICATION_IMAGE_COUNT, size)])


def _verify_predictions(actual: dict[str, np.ndarray], classifier: Classifier, embeddings: np.ndarray) -> None:
    """Ties may break either way, so the open-set score is compared for the class that the graph selected."""
    directions = classifier.normalize_embeddings(embeddings)
    logits = classifier.ranker.compute_scores(embeddings, directions)
    logit_error = (logits.max(axis=1) - logits[np.arange(len(logits)), actual["nearest"]]).max()
    score_error = np.abs(
        actual["score"] - classifier.open_set_scorer.compute_scores(directions, actual["nearest"])
    ).max()
    if not (logit_error <= 1e-3 * np.abs(logits).max() and score_error <= _MAX_SCORE_ERROR):
        raise ModelError(
            f"expected the frozen matcher to reproduce the gallery's predictions, got a score error of "
            f"{score_error:.3f} and a logit error of {logit_error:.3g}. Nothing was written."
        )
