"""The detector for one revision of a gallery: propose boxes, embed their crops, and classify those."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import safetensors.numpy

from edgefsl.detection.boxes import crop_box
from edgefsl.detection.proposals import MAX_OVERLAP, MIN_OBJECTNESS, Proposals, suppress_duplicates
from edgefsl.gallery.snapshot import GallerySnapshot
from edgefsl.imaging.geometry import Box
from edgefsl.matchers.classifier import Classifier
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.proposal_network import ProposalNetwork
from edgefsl.recognizer.results import Detection

_MIN_WEAK_SCORE = 0.25  # the open-set score from which a weak proposal counts as an object
_MAX_WEAK_OVERLAP = 0.6  # replaces MAX_OVERLAP for a weak proposal, whose box is often displaced from its object


@dataclass(frozen=True)
class DetectorFit:
    """What the detector has learned from a gallery's shots."""

    input_sizes: list[int]  # the longer side of the proposal network's input, for each pass over a frame
    residual: np.ndarray | None  # the refit of its last layer; None without shots
    classifier: Classifier | None  # fitted on the objects' crops; None without classes

    def to_bytes(self) -> bytes:
        arrays = {"input_sizes": np.array(self.input_sizes), "residual": self.residual}
        arrays["classifier"] = np.frombuffer(self.classifier.to_bytes(), np.uint8) if self.classifier else None
        return safetensors.numpy.save({name: array for name, array in arrays.items() if array is not None})

    @classmethod
    def from_bytes(cls, data: bytes) -> "DetectorFit":
        arrays = safetensors.numpy.load(data)
        classifier = Classifier.from_bytes(arrays["classifier"].tobytes()) if "classifier" in arrays else None
        return cls(arrays["input_sizes"].tolist(), arrays.get("residual"), classifier)


@dataclass(frozen=True)
class FittedDetector:
    snapshot: GallerySnapshot
    network: ProposalNetwork
    model: EmbeddingModel
    fit: DetectorFit
    threshold: float  # the minimum open-set score for a label

    @cached_property
    def names(self) -> list[str]:
        """The class names, by the classifier's index."""
        return list(self.snapshot.classes)

    def detect_objects(self, frame: np.ndarray) -> list[Detection]:
        """Return the objects in the BGR `frame`, highest score first.

        Nested boxes are suppressed by their scores, not by objectness, so that a tray does not hide what lies on it.
        """
        proposals = self.propose_boxes(frame)
        boxes, objectness = proposals.boxes, proposals.objectness
        detections = self.classify_boxes(boxes, objectness, self.embed_boxes(frame, boxes))
        scores, is_strong = np.array([detection.score for detection in detections]), objectness >= MIN_OBJECTNESS
        indices = np.flatnonzero(is_strong | (scores >= _MIN_WEAK_SCORE * objectness))
        indices = indices[np.argsort(-scores[indices], kind="stable")]
        max_overlaps = np.where(is_strong[indices], MAX_OVERLAP, _MAX_WEAK_OVERLAP)
        return [detections[index] for index in indices[suppress_duplicates(boxes[indices], max_overlaps)]]

    def propose_boxes(self, frame: np.ndarray) -> Proposals:
        """Return distinct proposals in the pixels of `frame`, including weak and nested ones."""
        return self.network.propose_boxes(frame, self.fit.input_sizes, self.fit.residual, keep_nested=True)

    def embed_boxes(self, frame: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Return the embeddings (N, D) of the crops around `boxes` (N, 4)."""
        if not len(boxes):
            return np.zeros((0, len(self.model.center)), np.float32)
        return self.model.embed_images([crop_box(frame, box) for box in boxes])

    def classify_boxes(self, boxes: np.ndarray, objectness: np.ndarray, embeddings: np.ndarray) -> list[Detection]:
        """Return a detection for each of `boxes`. Its score is the objectness times the open-set score.

        `objectness` (N,) and `embeddings` (N, D) may be means over a track.
        """
        if self.fit.classifier is None or not len(boxes):
            return [Detection(Box(*box), None, None, 0.0) for box in np.asarray(boxes).tolist()]
        indices, scores = self.fit.classifier.classify_embeddings(embeddings)
        detections: list[Detection] = []
        for box, index, score, confidence in zip(
            np.asarray(boxes).tolist(), indices, scores.tolist(), objectness, strict=True
        ):
            name = self.names[index]
            detections.append(
                Detection(Box(*box), name if score >= self.threshold else None, name, float(confidence * score))
            )
        return detections
