"""Selecting a few sharp and diverse shots from a take: the frames that one capture step recorded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from edgefsl.detection.boxes import compute_areas
from edgefsl.enrollment.box_refinement import measure_margins
from edgefsl.enrollment.object_location import BORDER_MARGIN, ObjectView
from edgefsl.gallery.shots import shrink_shot
from edgefsl.imaging.foreground import measure_outline_ratio
from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.quality import find_image_defect, measure_sharpness
from edgefsl.imaging.video_source import Frame
from edgefsl.matchers.diversity import DUPLICATE_VIEW_DISTANCE, find_outliers, sample_farthest_points
from edgefsl.matchers.support import l2_normalize
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.shot_loader import CroppedImage

_MIN_CANDIDATE_COUNT = 32
_MIN_RELATIVE_SHARPNESS = 0.7  # as a fraction of the take's median
# A view that a take missed lies within this multiple of the take's median distance from its mean ...
_VIEW_DISTANCE_FACTOR = 4
# ... and within this cosine distance. The same scene without a hand-held object is at least 1.5 times as far.
_MAX_VIEW_DISTANCE = 0.27

_CLUSTER_SEED_COUNT = 4
_CLUSTER_RADII = (0.05, 0.2)  # cosine distances from the seed: a static scene, and one with slight motion
_MIN_CLUSTER_SIZE = 3  # frames, both inside and outside a cluster
_MIN_CLUSTER_SEPARATION = 0.33  # cosine distance; the views of one object in the tuning clips reach 0.31
_MIN_GROUP_FRACTION = 0.2  # of the frames; a smaller group counts as outliers
_MIN_OUTLINE_RATIO = 1.8
_OUTLINE_SAMPLE_COUNT = 5

_MAX_EXIT_MARGIN = 0.05  # of the frame; a track that ends this near the border, or one step further, left there
_MIN_WHOLE_AREA = 0.85  # of the median box; a smaller one at the border shows only part of the object
_MIN_LOCATED_FRACTION = 0.75  # of the frames; with fewer, the others may show sides that the proposals miss


@dataclass(frozen=True)
class _Candidate:
    shot: CroppedImage
    sharpness: float
    time: float


@dataclass(frozen=True)
class CandidateFrames:
    """Frames of one take, in capture order."""

    images: list[CroppedImage]
    normalized_embeddings: np.ndarray  # (frames, D)
    sharpness: np.ndarray  # (frames,)
    times: np.ndarray  # (frames,), in seconds
    views: list[ObjectView | None]  # None where the object has not been located

    def __len__(self) -> int:
        return len(self.images)

    def attach_views(self, views: Sequence[ObjectView | None]) -> "CandidateFrames":
        """Return these frames with the object's view in each, whose box becomes that of the frame's shot."""
        images = [
            replace(image, box=view.box if view else None) for image, view in zip(self.images, views, strict=True)
        ]
        return replace(self, images=images, views=list(views))

    def select_diverse(self, max_count: int) -> "CandidateFrames":
        """Select up to `max_count` frames by farthest-point sampling, on both the frame and the object's crop."""
        embeddings = self.normalized_embeddings
        if (crop_embeddings := self._get_crop_embeddings()) is not None:
            embeddings = l2_normalize(np.hstack([embeddings, crop_embeddings]))
        return self._select_indices(np.sort(sample_farthest_points(embeddings, max_count)[0]))

    def drop_outside_track(self) -> "CandidateFrames":
        """Drop the frames before the object enters at a border and after it leaves at one. They may show another."""
        indices, boxes = self._get_boxes()
        if not self._find_new_objects().any():
            return self
        steps = np.abs(np.diff(boxes[:, :2], axis=0)).max(axis=1) / np.diff(indices)  # per frame
        max_margin = _MAX_EXIT_MARGIN + (np.median(steps) if len(steps) else 0)
        has_entered, has_left = measure_margins(boxes[[0, -1]]) < max_margin
        positions = np.arange(len(self))
        return self._drop_frames((has_entered & (positions < indices[0])) | (has_left & (positions > indices[-1])))

    def drop_poorly_located(self) -> "CandidateFrames":
        """If most frames have a box, drop the others, and those in which the object is partly out of view."""
        indices, boxes = self._get_boxes()
        if len(indices) < _MIN_LOCATED_FRACTION * len(self):
            return self
        areas = compute_areas(boxes)
        is_partial = (measure_margins(boxes) < BORDER_MARGIN) & (areas < _MIN_WHOLE_AREA * np.median(areas))
        return self._select_indices(indices[~is_partial])

    def drop_blurred(self, min_count: int) -> "CandidateFrames":
        """Drop frames that are much less sharp than the median, but keep the `min_count` sharpest."""
        descending = np.sort(self.sharpness)[::-1]
        min_sharpness = min(_MIN_RELATIVE_SHARPNESS * np.median(descending), descending[:min_count][-1])
        return self._drop_frames(self.sharpness < min_sharpness)

    def drop_outliers(self) -> "CandidateFrames":
        """Drop isolated frames, which farthest-point sampling would select first."""
        return self._drop_frames(find_outliers(self.normalized_embeddings))

    def drop_background(self, background: np.ndarray) -> "CandidateFrames":
        """Drop frames that are nearer to a row of the normalized embeddings `background` (N, D) than to the mean."""
        background_distances = (1 - self.normalized_embeddings @ background.T).min(axis=1, initial=np.inf)
        return self._drop_frames((background_distances < self._compute_mean_distances()) & ~self._find_new_objects())

    def drop_empty_scene(self, background: np.ndarray) -> "CandidateFrames":
        """Drop the frames without the object. The normalized embeddings `background` (N, D) may have no rows.

        A separate cluster is the empty scene if it matches `background`, or if the other frames add an object to it.
        If it adds an object to the frames that are far from it, those are the empty scene. A frame in which the
        object was located as new is never dropped.
        """
        for seed_index, in_cluster, is_far in self._find_separate_clusters():
            background_distance = (1 - background @ self.normalized_embeddings[seed_index]).min(initial=np.inf)
            outline_ratio = self._measure_median_outline_ratio(is_far, seed_index)
            # A smaller group with an added object is more likely a hand that briefly covers the enrolled one.
            others_add_object = outline_ratio >= _MIN_OUTLINE_RATIO and (~in_cluster).mean() >= _MIN_GROUP_FRACTION
            cluster_adds_object = outline_ratio <= 1 / _MIN_OUTLINE_RATIO and (~is_far).mean() >= _MIN_GROUP_FRACTION
            if background_distance < DUPLICATE_VIEW_DISTANCE or others_add_object:
                is_empty = in_cluster
            elif cluster_adds_object:
                is_empty = is_far
            else:
                continue
            if not (is_empty := is_empty & ~self._find_new_objects()).any():
                continue
            empty_scene = np.concatenate([background, self.normalized_embeddings[is_empty]])
            return self._drop_frames(is_empty).drop_background(empty_scene)
        return self.drop_background(background)

    def is_mixed(self) -> bool:
        """Return whether the frames, and the object's crops, form two large groups too far apart to be one object."""
        crop_embeddings = self._get_crop_embeddings()
        crops = self if crop_embeddings is None else replace(self, normalized_embeddings=crop_embeddings)
        return self._has_two_groups() and crops._has_two_groups()

    def is_similar_to(self, scene: "CandidateFrames") -> bool:
        """Return whether most frames of `scene` could be further views of this take's object."""
        object_frames = self.drop_background(scene.normalized_embeddings).drop_outliers()  # it may enter late
        distances = (1 - scene.normalized_embeddings @ object_frames.normalized_embeddings.T).min(axis=1)
        max_distance = _VIEW_DISTANCE_FACTOR * np.median(self._compute_mean_distances())
        return bool(np.median(distances) < np.clip(max_distance, DUPLICATE_VIEW_DISTANCE / 2, _MAX_VIEW_DISTANCE))

    def _get_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices (N,) of the frames in which the object was located, and its boxes (N, 4)."""
        boxes = np.array([tuple(view.box) for view in self.views if view]).reshape(-1, 4)
        return np.flatnonzero([view is not None for view in self.views]), boxes

    def _get_crop_embeddings(self) -> np.ndarray | None:
        """Return the normalized embeddings (frames, D) of the object's crops, or None unless every frame has one."""
        embeddings = [view.normalized_embedding for view in self.views if view]
        return np.array(embeddings) if len(embeddings) == len(self) else None

    def _find_new_objects(self) -> np.ndarray:
        return np.array([view is not None and view.is_new for view in self.views])

    def _has_two_groups(self) -> bool:
        fractions = (in_cluster.mean() for _, in_cluster, _ in self._find_separate_clusters())
        return any(_MIN_GROUP_FRACTION <= fraction <= 1 - _MIN_GROUP_FRACTION for fraction in fractions)

    def _find_separate_clusters(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield (seed index, cluster mask, far frames' mask) for each cluster that is far from most other frames."""
        distances = 1 - self.normalized_embeddings @ self.normalized_embeddings.T
        seed_indices, _ = sample_farthest_points(self.normalized_embeddings, _CLUSTER_SEED_COUNT)
        for radius, seed_index in product(_CLUSTER_RADII, seed_indices):
            in_cluster = distances[seed_index] < radius
            if min(in_cluster.sum(), (~in_cluster).sum()) < _MIN_CLUSTER_SIZE:
                continue
            is_far = distances[:, in_cluster].min(axis=1) >= _MIN_CLUSTER_SEPARATION
            if 2 * is_far.sum() >= (~in_cluster).sum():
                yield seed_index, in_cluster, is_far

    def _measure_median_outline_ratio(self, mask: np.ndarray, reference_index: int) -> float:
        """Return the median outline ratio of a sample of the frames in `mask` to the frame at `reference_index`."""
        indices = np.flatnonzero(mask)[np.linspace(0, mask.sum() - 1, _OUTLINE_SAMPLE_COUNT).astype(int)]
        reference = self.images[reference_index].image
        return float(np.median([measure_outline_ratio(self.images[index].image, reference) for index in indices]))

    def _compute_mean_distances(self) -> np.ndarray:
        """Return each frame's cosine distance to the mean embedding."""
        return 1 - self.normalized_embeddings @ l2_normalize(self.normalized_embeddings.mean(axis=0))

    def _drop_frames(self, mask: np.ndarray) -> "CandidateFrames":
        """Drop the frames where `mask` is True, unless that would leave none."""
        return self if mask.all() else self._select_indices(np.flatnonzero(~mask))

    def _select_indices(self, indices: np.ndarray) -> "CandidateFrames":
        images, views = [self.images[index] for index in indices], [self.views[index] for index in indices]
        return CandidateFrames(
            images, self.normalized_embeddings[indices], self.sharpness[indices], self.times[indices], views
        )


class FrameSampler:
    """Keeps the sharpest frame of each window of a take. The window size doubles as needed, which bounds memory."""

    def __init__(self, source_name: str, shot_count: int) -> None:
        self._source_name, self.shot_count = source_name, shot_count
        self._max_candidate_count = 2 * max(_MIN_CANDIDATE_COUNT, shot_count)
        self._candidates: list[_Candidate] = []  # one for each window
        self._window_size, self._frame_count = 1, 0
        self._start_time = self._end_time = 0.0

    @property
    def duration(self) -> float:
        """Seconds from the first frame to the last."""
        return self._end_time - self._start_time

    @property
    def candidate_count(self) -> int:
        return len(self._candidates)

    def add_frame(self, frame: Frame, zone: Zone | None) -> None:
        if not self._frame_count:
            self._start_time = frame.time
        self._end_time = frame.time
        if self._frame_count == self._max_candidate_count * self._window_size:
            pairs = zip(self._candidates[::2], self._candidates[1::2], strict=True)
            self._candidates = [max(pair, key=lambda candidate: candidate.sharpness) for pair in pairs]
            self._window_size *= 2
        image = zone.crop_image(frame.image) if zone else frame.image
        sharpness = measure_sharpness(image)
        window_index, window_offset = divmod(self._frame_count, self._window_size)
        if window_offset == 0 or sharpness > self._candidates[-1].sharpness:
            shot = CroppedImage(shrink_shot(image), f"{self._source_name}, frame {frame.index}", zone)
            self._candidates[window_index:] = [_Candidate(shot, sharpness, frame.time)]
        self._frame_count += 1

    def drop_frames_after(self, end_time: float) -> None:
        """End the take at the frame time `end_time`. No frame may be added afterwards."""
        self._candidates = [candidate for candidate in self._candidates if candidate.time <= end_time]
        self._end_time = min(self._end_time, end_time)

    def build_candidates(self, model: EmbeddingModel) -> CandidateFrames:
        """Embed the candidates, without the black, blank and tiny ones unless there are no others."""
        candidates = [candidate for candidate in self._candidates if not find_image_defect(candidate.shot.image)]
        candidates = candidates or self._candidates
        embeddings = np.concatenate([model.embed_images([candidate.shot.image]) for candidate in candidates])
        return CandidateFrames(
            [candidate.shot for candidate in candidates],
            model.normalize_embeddings(embeddings),
            np.array([candidate.sharpness for candidate in candidates]),
            np.array([candidate.time for candidate in candidates]),
            [None] * len(candidates),
        )
