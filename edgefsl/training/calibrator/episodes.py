"""Open-set episodes from embedded families. An episode pools one or more families, and enrolls some of the classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefsl.training.calibrator.families import Family

NEAR_LABEL, FAR_LABEL = -1, -2  # a query of an unknown class, whose family has an enrolled class or has none

# Each value is equally likely. The counts are limited by what a family has.
_FAMILY_COUNTS = (1, 1, 1, 1, 1, 1, 2, 3, 4, 8)
_CLASS_COUNTS = (1, 1, 1, 2, 3, 5, 7, 10, 20, 20, 60)
_SHOT_COUNTS = (1, 2, 3, 4, 5, 5, 5, 8, 30)
_MAX_QUERY_COUNTS = 48, 64, 8  # of enrolled classes, near and far
_MAX_MIXED_FAMILY_SIZE = 12  # classes; keeps a large family from outnumbering the others


@dataclass(frozen=True)
class Episode:
    embeddings: np.ndarray  # as in SupportSet
    counts: np.ndarray
    class_count: int
    queries: np.ndarray  # (N, D)
    labels: np.ndarray  # (N,): a class index, NEAR_LABEL or FAR_LABEL


def sample_episode(
    sources: Sequence[Sequence[Family]], weights: Sequence[float], center: np.ndarray, rng: np.random.Generator
) -> Episode:
    """Draw families from `sources`, which are selected in proportion to `weights`."""
    sampled = _sample_families(sources, weights, rng.choice(_FAMILY_COUNTS) + 1, rng)
    families = [_perturb_family(family, center, rng) for family in sampled[:-1] or sampled]
    max_family_size = None if len(families) == 1 else _MAX_MIXED_FAMILY_SIZE
    classes = [(family, index) for family in families for index in rng.permutation(len(family.shots))[:max_family_size]]
    classes = [classes[index] for index in rng.permutation(len(classes))]
    shot_count, has_equal_counts = rng.choice(_SHOT_COUNTS), rng.random() < 0.8
    groups = []
    for family, index in classes[: max(1, min(rng.choice(_CLASS_COUNTS), len(classes) * 3 // 4))]:
        count = shot_count if has_equal_counts else rng.integers(1, shot_count + 1)
        groups.append(family.shots[index, rng.permutation(family.shots.shape[1])[:count]])
    backgrounds = []
    if rng.random() < 0.2:  # the empty scene, if the family has it, and perhaps an object that is not enrolled
        last_family, last_index = classes[-1]
        backgrounds = [*classes[0][0].backgrounds, *last_family.shots[last_index, : rng.integers(6)]]
    queries = [family.queries[index] for family, index in classes]
    enrolled_family_ids = {id(family) for family, _ in classes[: len(groups)]}
    labels = []
    for label, (family, index) in enumerate(classes):
        unknown_label = NEAR_LABEL if id(family) in enrolled_family_ids else FAR_LABEL
        labels += [label if label < len(groups) else unknown_label] * len(family.queries[index])
    if len(sampled) > 1:
        queries.append(sampled[-1].queries[:, 0])
        labels += [FAR_LABEL] * len(queries[-1])
    label_array = np.array(labels)
    masks = label_array >= 0, label_array == NEAR_LABEL, label_array == FAR_LABEL
    selected = np.concatenate(
        [rng.permutation(np.flatnonzero(mask))[:count] for mask, count in zip(masks, _MAX_QUERY_COUNTS, strict=True)]
    )
    return Episode(
        np.concatenate([*groups, *(shot[None] for shot in backgrounds)]),
        np.array([len(group) for group in groups] + [1] * len(backgrounds)),
        len(groups),
        np.concatenate(queries, dtype=np.float32)[selected],
        label_array[selected],
    )


def _sample_families(
    sources: Sequence[Sequence[Family]], weights: Sequence[float], count: int, rng: np.random.Generator
) -> list[Family]:
    """Return up to `count` distinct families."""
    source_indices = rng.choice(len(sources), count, p=np.array(weights) / sum(weights)).tolist()
    keys = dict.fromkeys((index, int(rng.integers(len(sources[index])))) for index in source_indices)
    return [sources[source_index][family_index] for source_index, family_index in keys]


def _perturb_family(family: Family, center: np.ndarray, rng: np.random.Generator) -> Family:
    """Derive an easier or a harder family in the embedding space, which adds variety without more inference."""
    shots, queries, backgrounds = family.shots, family.queries, family.backgrounds
    if len(shots) >= 8 and rng.random() < 0.15:  # pairs of classes merge, as an object with two different sides
        pairs = rng.permutation(len(shots))[: len(shots) // 2 * 2]
        shots = shots[pairs].reshape(len(pairs) // 2, -1, *shots.shape[2:])
        queries = queries[pairs].reshape(len(pairs) // 2, -1, queries.shape[2])
    if rng.random() < 0.5:  # scale the distances between the classes, and from their mean to the center
        means = np.concatenate([shots[:, :, 0], queries], axis=1).mean(axis=1, dtype=np.float32)  # (classes, D)
        common_offset = rng.uniform(-0.3, 0.4) * (means.mean(axis=0) - center)
        offsets = common_offset + rng.uniform(-0.6, 0.3) * (means.mean(axis=0) - means)
        shots, queries = shots + offsets[:, None, None], queries + offsets[:, None]
        backgrounds = backgrounds + common_offset
    return Family(shots, queries, backgrounds)
