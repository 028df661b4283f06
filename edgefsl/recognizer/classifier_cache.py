"""Fitting a classifier from the shots' images, which a model with an adapter requires, and serializing the fit."""

import logging
import zlib

import numpy as np
import safetensors.numpy

from edgefsl.gallery.shots import decode_shot
from edgefsl.gallery.store import Gallery, GallerySnapshot
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.matchers.classifier import Classifier
from edgefsl.models.adapters import Adaptation
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.embedding_cache import build_support_set, embed_shots

_CLASSIFIER_KEY = "classifier"
# The parts of the key under which edgefsl 0.2.0 stored a fit.
_V0_2_FIT_KEY = "{sha256}/{input_size}/2/{matcher}/3/{checksum}"
_V0_2_HEAD_KEYS = {
    "scale",
    "steps",
    "rate",
    "pair_weights",
    "gate_views",
    "shrinkage",
    "least_spread",
    "stranger_median",
    "stranger_scale",
}

log = logging.getLogger(__name__)


def fit_from_images(
    gallery: Gallery, snapshot: GallerySnapshot, model: EmbeddingModel, matcher: str
) -> tuple[EmbeddingModel, Classifier] | None:
    """Adapt `model` if it has an adapter, embed every shot, and fit `matcher`. None if a shot was deleted meanwhile."""
    groups: list[dict[str, bytes]] = []  # JPEG data by digest: one group per class, then the background
    for shots in (*snapshot.classes.values(), snapshot.background):
        groups.append({shot.digest: gallery.read_shot_image(shot.id) or b"" for shot in shots})
        if not all(groups[-1].values()) and gallery.get_revision() != snapshot.revision:
            return None
    if model.manifest.adapter:
        stored_adaptation = _read_v0_2_adaptation(gallery, snapshot.revision, model, matcher)
        model = model.apply_adaptation(stored_adaptation or _compute_adaptation(model, groups[:-1]))
    *classes, background = (dict(zip(group, embed_shots(model, group.values()), strict=True)) for group in groups)
    return model, Classifier.fit(matcher, build_support_set(classes, background, model))


def serialize_fit(model: EmbeddingModel, classifier: Classifier) -> bytes:
    if model.adaptation is None:
        return classifier.to_bytes()
    arrays = {name: np.ascontiguousarray(array) for name, array in model.adaptation.to_arrays().items()}
    return safetensors.numpy.save(arrays | {_CLASSIFIER_KEY: np.frombuffer(classifier.to_bytes(), np.uint8)})


def deserialize_fit(data: bytes, model: EmbeddingModel) -> tuple[EmbeddingModel, Classifier]:
    """The inverse of `serialize_fit`. It does not require torch for any adapter."""
    if model.manifest.adapter is None:
        return model, Classifier.from_bytes(data)
    adaptation, classifier_data = _split_adapted_fit(data)
    return model.apply_adaptation(adaptation), Classifier.from_bytes(classifier_data)


def _compute_adaptation(model: EmbeddingModel, classes: list[dict[str, bytes]]) -> Adaptation:
    """Adapt to the JPEG data in `classes`, in digest order, so that the result is independent of enrollment order."""
    if model.manifest.has_adapted_weights:
        log.info("MAML retrains on every shot and then needs a new engine, which takes minutes on TensorRT.")
    jpegs = [group[digest] for group in classes for digest in sorted(group)]
    images = np.array([resize_to_square(decode_shot(jpeg), model.input_size) for jpeg in jpegs])
    return model.compute_adaptation(images, np.array([len(group) for group in classes]))


def _read_v0_2_adaptation(gallery: Gallery, revision: int, model: EmbeddingModel, matcher: str) -> Adaptation | None:
    """Return the inner loop's result from a fit that edgefsl 0.2.0 stored for this model and `revision`, if any.

    That fit's classifier is obsolete, but a device without torch cannot recompute its adaptation.
    """
    manifest = model.manifest
    if manifest.adapter is None or not manifest.adapter.requires_inner_loop:
        return None
    checksum = zlib.crc32(model.center.tobytes() + manifest.head.model_dump_json(include=_V0_2_HEAD_KEYS).encode())
    key = _V0_2_FIT_KEY.format(sha256=manifest.sha256, input_size=model.input_size, matcher=matcher, checksum=checksum)
    data = gallery.read_cached_fit(key, revision)
    return _split_adapted_fit(data)[0] if data else None


def _split_adapted_fit(data: bytes) -> tuple[Adaptation, bytes]:
    arrays = safetensors.numpy.load(data)
    classifier_data = arrays.pop(_CLASSIFIER_KEY).tobytes()
    return Adaptation.from_arrays(arrays), classifier_data
