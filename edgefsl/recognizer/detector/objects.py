"""The object in each shot: its box, and the embeddings of its crop."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from edgefsl.detection.boxes import crop_fraction_box
from edgefsl.errors import GalleryError
from edgefsl.gallery.shots import Shot, decode_shot
from edgefsl.gallery.store import EMBEDDING_DTYPE, Gallery
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.models.proposal_network import ProposalNetwork
from edgefsl.recognizer.detector.localization import locate_object
from edgefsl.recognizer.embedding_cache import GalleryEmbeddings

OBJECTS_VERSION = 3  # part of the key of cached objects: increment it when localization or cropping changes
_BATCH_SIZE = 100  # shots per transaction
_ROTATIONS = (cv2.ROTATE_90_CLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_COUNTERCLOCKWISE)
_BOX_DTYPE = np.dtype("<f4")

log = logging.getLogger(__name__)


class ShotDeletedError(Exception):
    """A shot or scene of the snapshot in use has been deleted since."""


@dataclass(frozen=True)
class ShotObject:
    box: np.ndarray  # (4,), in fractions of the shot's scene, or else of its image
    embeddings: np.ndarray  # (augmentations, D)

    def to_bytes(self) -> bytes:
        return self.box.astype(_BOX_DTYPE).tobytes() + self.embeddings.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes, dimension: int) -> "ShotObject":
        box = np.frombuffer(data, _BOX_DTYPE, 4)
        return cls(box, np.frombuffer(data, EMBEDDING_DTYPE, offset=box.nbytes).reshape(-1, dimension))


def decode_stored_image(jpeg: bytes | None) -> np.ndarray:
    if jpeg is None:
        raise ShotDeletedError
    return decode_shot(jpeg)


class ObjectCache:
    """The objects under `model` in memory, backed by the cache in `gallery`. Not thread-safe."""

    def __init__(self, gallery: Gallery, network: ProposalNetwork, model: EmbeddingModel) -> None:
        self._gallery, self._network, self.model = gallery, network, model
        self._is_cacheable = model.adaptation is None  # an adapted model's embeddings depend on all classes
        self._key = f"{model.cache_key}/{network.manifest.sha256}/{OBJECTS_VERSION}"
        self._objects: dict[tuple[int, object], ShotObject] = {}  # by shot id and box, which an import may change

    def get_objects(self, gallery_embeddings: GalleryEmbeddings, store: bool) -> dict[int, ShotObject]:
        """Return the object of each class shot, by shot id. With `store`, write new ones to the gallery."""
        shots = [shot for shots in gallery_embeddings.snapshot.classes.values() for shot in shots]
        missing = [shot for shot in shots if (shot.id, shot.box) not in self._objects]
        for start in range(0, len(missing), _BATCH_SIZE):
            computed = self._load_objects(missing[start : start + _BATCH_SIZE], gallery_embeddings)
            if computed and self._is_cacheable and store:
                with suppress(GalleryError):  # detection continues on a locked, full or read-only gallery
                    self._gallery.store_object_cache(self._key, computed)
            if computed and (remaining_count := len(missing) - start - _BATCH_SIZE) > 0:
                log.info("Preparing shots for detection: %d to go", remaining_count)
        self._objects = {(shot.id, shot.box): self._objects[shot.id, shot.box] for shot in shots}  # evicts deleted ones
        return {shot_id: shot_object for (shot_id, _), shot_object in self._objects.items()}

    def _load_objects(self, shots: Sequence[Shot], gallery_embeddings: GalleryEmbeddings) -> dict[int, bytes]:
        """Read the objects of `shots` from the gallery, or else compute them. Return the latter, serialized."""
        stored = self._gallery.read_object_cache([shot.id for shot in shots], self._key) if self._is_cacheable else {}
        computed = {}
        for shot in shots:
            shot_object = ShotObject.from_bytes(stored[shot.id], len(self.model.center)) if shot.id in stored else None
            if shot_object is None or (shot.box and not np.allclose(shot_object.box, [*shot.box], atol=1e-6)):
                shot_object = self._compute_object(shot, gallery_embeddings.vectors[shot.id])
                computed[shot.id] = shot_object.to_bytes()
            self._objects[shot.id, shot.box] = shot_object
        return computed

    def _compute_object(self, shot: Shot, shot_embeddings: np.ndarray) -> ShotObject:
        """Embed the crop's usual augmentations, and its rotations by right angles: objects lie in any direction."""
        image = decode_stored_image(self._gallery.read_shot_image(shot.id))
        box = np.array([*shot.box], np.float32) if shot.box else locate_object(self._network, image)
        crop = image if shot.scene else crop_fraction_box(image, box)  # a scene's shot is the crop
        augmented = shot_embeddings if shot.scene and self._is_cacheable else self.model.embed_augmentations(crop)
        rotated = self.model.embed_images([cv2.rotate(crop, rotation) for rotation in _ROTATIONS])
        return ShotObject(box, np.concatenate([augmented, rotated], dtype=EMBEDDING_DTYPE))
