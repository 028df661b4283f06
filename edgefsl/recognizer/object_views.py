"""The object in a boxed frame: a shot that is a whole frame, with a box. Its crop excludes the surroundings."""

from collections.abc import Sequence

import numpy as np

from edgefsl.detection.boxes import crop_fraction_box
from edgefsl.gallery.shots import NewShot, Shot, decode_shot
from edgefsl.gallery.store import Gallery
from edgefsl.imaging.geometry import Box
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.embedding_cache import GalleryEmbeddings

_MAX_CROP_COUNT = 48  # a class's latest; bounds the cost of counting its views


def get_frame_box(shot: Shot | NewShot) -> Box | None:
    """Return the box of a boxed frame, and None for any other shot. A scene's shot is a crop already."""
    return None if shot.scene else shot.box


def read_object_crop(gallery: Gallery, shot: Shot) -> np.ndarray | None:
    """Return the crop of a boxed frame; None for any other shot, and for one that has been deleted."""
    if (box := get_frame_box(shot)) and (jpeg := gallery.read_shot_image(shot.id)):
        return crop_fraction_box(decode_shot(jpeg), box)
    return None


def embed_objects(
    gallery: Gallery, model: EmbeddingModel, embeddings: GalleryEmbeddings, shots: Sequence[Shot]
) -> list[np.ndarray]:
    """Return embeddings (D,) of one class's `shots`: of the latest boxed frames' crops, and of whole other shots."""
    crops = (read_object_crop(gallery, shot) for shot in list(filter(get_frame_box, shots))[-_MAX_CROP_COUNT:])
    whole_embeddings = [embeddings.vectors[shot.id][0] for shot in shots if not get_frame_box(shot)]
    return whole_embeddings + [model.embed_images([crop])[0] for crop in crops if crop is not None]
