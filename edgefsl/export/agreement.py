"""Measure how much a frozen recognizer's answers differ from those of the recognizer that it was exported from.

Both label an enrolled shot correctly, so the shots themselves would show no difference. The comparison uses randomly
perturbed shots instead. A staircase procedure adjusts the perturbation's strength until about half of them get a
label, so the scores span the threshold whether the gallery's classes are narrow or broad.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.errors import GalleryError
from edgefsl.export.freeze import FrozenRecognizer
from edgefsl.gallery.shots import decode_shot
from edgefsl.graph.tensors import INPUT_NAME
from edgefsl.imaging.augmentations import Augmentation
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.recognizer import BaseRecognizer, Match

IMAGE_COUNT = 400  # independent of the gallery's size; the standard error of a rate of 5% is then 1.1 points
_BATCH_SIZE = 20  # images per step of the staircase; a divisor of IMAGE_COUNT
_MAX_STRENGTH = 2.5


@dataclass(frozen=True)
class AnswerDifference:
    """The field names are keys of `export --gallery --json`."""

    reference_precision: str  # of the recognizer's model
    image_count: int
    labeled_count: int  # images to which the recognizer gives a label
    label_mismatch_percent: float  # unknown counts as a label value
    mean_score_difference: float  # absolute
    max_score_difference: float


def measure_difference(frozen: FrozenRecognizer, recognizer: BaseRecognizer) -> AnswerDifference:
    """Compare the two on IMAGE_COUNT perturbed shots of the recognizer's gallery. The result is deterministic."""
    rng, strength = np.random.default_rng(0), 1.0
    # Background shots are excluded, because they rarely score near the threshold.
    shot_ids = [shot.id for shots in recognizer.gallery.read_snapshot().classes.values() for shot in shots]
    images, size = [], frozen.metadata["input_size"]
    matches: list[Match] = []
    for batch_ids in np.resize(rng.permutation(shot_ids), IMAGE_COUNT).reshape(-1, _BATCH_SIZE).tolist():
        jpegs = filter(None, map(recognizer.gallery.read_shot_image, batch_ids))  # another process may delete a shot
        batch = [_perturb_image(decode_shot(jpeg), size, strength, rng) for jpeg in jpegs]
        batch_matches = recognizer.match_many([(image, None) for image in batch])
        labeled_fraction = sum(match.label is not None for match in batch_matches) / _BATCH_SIZE
        strength = min(strength * math.exp(labeled_fraction - 0.5), _MAX_STRENGTH)
        images += batch
        matches += batch_matches
    if not images:
        raise GalleryError.create_empty_error(recognizer.gallery.path)
    return compare_answers(frozen, images, matches, recognizer.model.manifest.precision)


def compare_answers(
    frozen: FrozenRecognizer, images: Sequence[np.ndarray], matches: Sequence[Match], reference_precision: str
) -> AnswerDifference:
    """Run `frozen` on `images` (BGR uint8, of its input size), and compare with the recognizer's `matches` for them."""
    engine = OnnxEngine(frozen.graph.SerializeToString())
    pairs = [(match, engine.run({INPUT_NAME: image[None]})) for match, image in zip(matches, images, strict=True)]
    labels = [*frozen.metadata["names"], None]  # index -1 is unknown
    mismatch_count = sum(match.label != labels[outputs["label"].item()] for match, outputs in pairs)
    score_differences = np.array([abs(match.score - outputs["score"].item()) for match, outputs in pairs])
    return AnswerDifference(
        reference_precision=reference_precision,
        image_count=len(images),
        labeled_count=sum(match.label is not None for match in matches),
        label_mismatch_percent=round(100 * mismatch_count / len(images), 2),
        mean_score_difference=round(float(score_differences.mean()), 4),
        max_score_difference=round(float(score_differences.max()), 4),
    )


def _perturb_image(image: np.ndarray, size: int, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Randomize the viewpoint and lighting, with deviations proportional to `strength`. Returns (size, size, 3)."""

    def sample_normal(deviation: float) -> float:
        return float(strength * deviation * np.clip(rng.standard_normal(), -2, 2))

    def sample_factor(log_deviation: float) -> float:
        return float(np.exp(sample_normal(log_deviation)))

    exposure, temperature = sample_factor(0.3), sample_factor(0.1)
    augmentation = Augmentation(
        zoom=sample_factor(0.3),
        squeeze=(sample_factor(0.15), sample_factor(0.15)),
        rotation_degrees=sample_normal(30),
        shift=(sample_normal(0.12), sample_normal(0.12)),
        blur=abs(sample_normal(1 / 224)),
        gain=(exposure * temperature, exposure, exposure / temperature),
        gamma=sample_factor(0.2),
        noise=abs(sample_normal(3)),
    )
    return augmentation.render_image(resize_to_square(image, round(size * augmentation.zoom)), size)
