"""Enrollment from a camera, stream or video file, with prompts that guide the user through each capture step."""

import functools
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgefsl.enrollment.frame_selection import CandidateFrames, FrameSampler
from edgefsl.enrollment.object_location import ObjectLocator
from edgefsl.errors import ModelError, SourceError
from edgefsl.gallery.shots import decode_shot, normalize_name
from edgefsl.gallery.snapshot import GallerySnapshot
from edgefsl.imaging.geometry import Box, Zone
from edgefsl.imaging.quality import find_image_defect, measure_channel_means
from edgefsl.imaging.video_source import Frame, VideoSource
from edgefsl.matchers.diversity import sample_farthest_points
from edgefsl.recognizer import BaseRecognizer, EnrollReport
from edgefsl.recognizer.embedding_cache import normalize_unaugmented_embeddings
from edgefsl.recognizer.results import Verdict, select_verdict
from edgefsl.recognizer.shot_loader import CroppedImage

DEFAULT_SHOT_COUNT, DEFAULT_SECONDS = 12, 5.0
_COUNTDOWN_SECONDS = 3.0
_EXPOSURE_WINDOW_SECONDS, _EXPOSURE_TIMEOUT_SECONDS = 0.5, 4.0
_MAX_EXPOSURE_DRIFT = 3  # gray levels by which a channel mean may vary within the window
_MIN_TAKE_SECONDS = 1.5  # a shorter take covers too few sides of an object, however much its frames differ
_MAX_EMPTY_FRACTION = 0.25  # of a take's frames; above it, the verdict is "partly-empty"
_MAX_BACKGROUND_COUNT = 12  # stored shots that the object is located against
_TIME_TOLERANCE = 1e-6  # seconds; the difference of two timestamps has a rounding error

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnrollmentPrompt:
    """What to display to the user for one frame."""

    image: np.ndarray
    zone: Zone | None
    instruction: str
    recording: bool = False
    completed_fraction: float | None = None  # of the current step; None if its duration is unknown
    remaining_seconds: float | None = None
    locate_object: Callable[[], Box | None] | None = (
        None  # runs a network; the box is in fractions of the zone or image
    )


@dataclass(frozen=True)
class _CaptureStep:
    countdown_instruction: str
    recording_instruction: str
    seconds: float
    shot_count: int


_BACKGROUND_STEPS = {
    "empty scene": _CaptureStep("Clear the scene: no object, no hands.", "Capturing the empty scene.", 1, 3),
    "bare hand": _CaptureStep("Show your bare hand, as if it held the object.", "Move your bare hand about.", 3, 9),
}


def enroll_from_source(
    recognizer: BaseRecognizer,
    name: str | None,
    source: VideoSource,
    *,
    shot_count: int = DEFAULT_SHOT_COUNT,
    seconds: float | None = None,
    zone: Zone | None = None,
    whole_frame: bool = False,
    background: bool = True,
    show_prompt: Callable[[EnrollmentPrompt], None] = lambda prompt: None,
) -> list[EnrollReport]:
    """Enroll class `name`, or the background for None, in one transaction. Its report is the first one returned.

    A file is read for `seconds`, or to its end. A live source is guided, and with `background`, a gallery without
    background shots gets some first. Without `zone` and `whole_frame`, the source's own stored zone applies, if any.
    """
    name = name if name is None else normalize_name(name)
    snapshot = recognizer.get_embeddings().snapshot
    can_locate = name is not None and can_propose_objects(recognizer)  # loads the network before the camera is read
    session = _CaptureSession(source, show_prompt)
    if zone is None and not whole_frame and source.source_id is not None:
        zone = _find_stored_zone(snapshot, source.source_id, session.frame_size)
    session.zone = zone and zone.scale_to_frame(session.frame_size)

    scenes: dict[str, CandidateFrames] = {}
    if source.is_live:
        session.wait_for_exposure()
        if name is not None and background and not snapshot.background:
            for scene_name, step in _BACKGROUND_STEPS.items():
                scene = session.run_capture_step(step).build_candidates(recognizer.model)
                scenes[scene_name] = scene.drop_blurred(step.shot_count).select_diverse(step.shot_count)
        if can_locate:
            session.locator = build_locator(recognizer, [session.last_image], list(scenes.values()))
        sampler = session.run_capture_step(_build_main_step(name, seconds or DEFAULT_SECONDS, shot_count))
    else:
        sampler = session.record_frames(f"Reading {source.name}", seconds, shot_count)
    return enroll_take(
        recognizer, name, sampler, source.name, can_locate=can_locate, scenes=scenes, source_id=source.source_id
    )


def enroll_take(
    recognizer: BaseRecognizer,
    name: str | None,
    sampler: FrameSampler,
    source_name: str,
    *,
    can_locate: bool,
    scenes: Mapping[str, CandidateFrames] | None = None,
    source_id: str | None = None,
) -> list[EnrollReport]:
    """Enroll the best frames of `sampler` as class `name`, and the `scenes` that lack its object as background.

    With `can_locate`, each shot gets the object's box. The frames' zone, if any, is stored for `source_id`.
    """
    shot_count = sampler.shot_count
    gallery_embeddings = recognizer.get_embeddings()  # the model may have changed during the capture
    take = sampler.build_candidates(recognizer.model)
    if name is None:
        shots = take.drop_blurred(shot_count).select_diverse(shot_count).images
        return recognizer.enroll_many({None: shots}, source_id=source_id)

    if defect := find_image_defect(take.images[0].image):  # a candidate has one only if every frame has
        raise SourceError(f"every frame of {source_name} {defect}. Check the lens cap, the light and the zone.")
    kept_scenes = _drop_scenes_with_object(scenes or {}, take, name)
    if can_locate:
        images = [shot.image for shot in take.images]
        locator = build_locator(recognizer, [images[0], images[len(images) // 2], images[-1]], kept_scenes)
        take = take.attach_views(locator.locate_in_take(images, take.times.tolist()))
    stored_background = gallery_embeddings.get_group(gallery_embeddings.snapshot.background).values()
    background_embeddings = [normalize_unaugmented_embeddings(recognizer.model, stored_background)]
    background_embeddings += [scene.normalized_embeddings for scene in kept_scenes]
    object_frames = take.drop_empty_scene(np.concatenate(background_embeddings)).drop_outside_track()
    sharp_frames = object_frames.drop_poorly_located().drop_blurred(shot_count).drop_outliers()
    shots_by_class: dict[str | None, list[CroppedImage]] = {name: sharp_frames.select_diverse(shot_count).images}
    if kept_scenes:
        shots_by_class[None] = [shot for scene in kept_scenes for shot in scene.images]
    report, *background_reports = recognizer.enroll_many(shots_by_class, source_id=source_id)

    object_fraction = len(object_frames) / sampler.candidate_count
    if object_fraction < 1:
        log.info("Dropped the frames that do not show '%s': %.0f%% of the take.", name, 100 * (1 - object_fraction))
    return [_add_take_verdict(report, sharp_frames, object_fraction, sampler.duration), *background_reports]


def can_propose_objects(recognizer: BaseRecognizer) -> bool:
    try:
        recognizer.propose_objects(np.zeros((64, 64, 3), np.uint8))
    except ModelError as error:
        log.info("The shots get no boxes, so detection will locate their objects itself: %s", error)
        return False
    return True


def build_locator(
    recognizer: BaseRecognizer, samples: Sequence[np.ndarray], scenes: Sequence[CandidateFrames]
) -> ObjectLocator:
    """Return a locator against the new background `scenes`, and the stored background shots nearest to `samples`."""
    backgrounds = [shot.image for scene in scenes for shot in scene.images]
    embeddings, model = recognizer.get_embeddings(), recognizer.model
    if shots := embeddings.snapshot.background:
        stored = normalize_unaugmented_embeddings(model, (embeddings.vectors[shot.id] for shot in shots))
        similarities = (stored @ model.normalize_embeddings(model.embed_images(samples)).T).max(axis=1)
        nearest = np.argsort(-similarities)[:_MAX_BACKGROUND_COUNT]
        diverse_order, _ = sample_farthest_points(stored[nearest], len(nearest))
        jpegs = (recognizer.gallery.read_shot_image(shots[index].id) for index in nearest[diverse_order])
        backgrounds += [decode_shot(jpeg) for jpeg in jpegs if jpeg is not None]
    return ObjectLocator(recognizer.propose_objects, model, backgrounds)


def _find_stored_zone(snapshot: GallerySnapshot, source_id: str, frame_size: tuple[int, int]) -> Zone | None:
    """Return the most recently set zone of `source_id` that fits the aspect ratio of `frame_size`, if any."""
    for stored in snapshot.stored_zones:
        if stored.source_id == source_id and stored.zone.matches_aspect_ratio(frame_size):
            log.info("Using this source's zone %s. --whole-frame ignores it.", stored.zone)
            return stored.zone
    return None


def _build_main_step(name: str | None, seconds: float, shot_count: int) -> _CaptureStep:
    if name is None:
        return _CaptureStep("Show only what must stay unknown.", "Capturing the background.", seconds, shot_count)
    instructions = f"Hold '{name}' in view.", "Turn it slowly, and move it nearer and further."
    return _CaptureStep(*instructions, seconds, shot_count)


def _drop_scenes_with_object(
    scenes: Mapping[str, CandidateFrames], take: CandidateFrames, name: str
) -> list[CandidateFrames]:
    """Return the `scenes` that differ from `take`. A similar one, as background, would reject class `name`."""
    kept_scenes = []
    for scene_name, scene in scenes.items():
        if not take.is_similar_to(scene):
            kept_scenes.append(scene)
            continue
        log.warning(
            "The %s looked just like '%s', so it was not kept. If the object was in view, run `edgefsl enroll "
            "--background` without it. If it was not, it is too small: bring it closer, or use --zone.",
            scene_name,
            name,
        )
    return kept_scenes


def _add_take_verdict(
    report: EnrollReport, frames: CandidateFrames, object_fraction: float, duration: float
) -> EnrollReport:
    """Return `report` with the verdict on the take itself, if that has precedence.

    The shots were selected from `frames`. The object was in view for `object_fraction` of `duration` seconds.
    """
    take_verdict: Verdict = "good"
    if frames.is_mixed():
        take_verdict = "mixed-take"
    elif 1 - object_fraction > _MAX_EMPTY_FRACTION:
        take_verdict = "partly-empty"
    elif object_fraction * duration < _MIN_TAKE_SECONDS and report.added == report.shots:
        take_verdict = "short-take"
    if select_verdict(report.verdict, take_verdict) == report.verdict:
        return report
    return replace(report, verdict=take_verdict, looks_like=None)


class _CaptureSession:
    """One pass over the frames of `source`, which consecutive capture steps share. Each frame is cropped to `zone`."""

    def __init__(self, source: VideoSource, show_prompt: Callable[[EnrollmentPrompt], None]) -> None:
        self._source, self._show_prompt = source, show_prompt
        frames = iter(source)
        first_frame = next(frames)
        self._frames = itertools.chain([first_frame], frames)
        self._start_time = first_frame.time
        self.frame_size = first_frame.image.shape[1], first_frame.image.shape[0]
        self.zone: Zone | None = None
        self.locator: ObjectLocator | None = None  # for the prompts' boxes
        self._last_frame = first_frame

    @property
    def last_image(self) -> np.ndarray:
        return self._crop_frame(self._last_frame)

    def wait_for_exposure(self) -> None:
        """Read frames until automatic exposure and white balance have converged, or until the timeout."""
        window: deque[tuple[float, np.ndarray]] = deque()  # elapsed seconds and channel means
        for frame, elapsed in self._read_frames_for(_EXPOSURE_TIMEOUT_SECONDS):
            self._show_prompt(EnrollmentPrompt(frame.image, self.zone, "Waiting for the exposure to settle."))
            window.append((elapsed, measure_channel_means(frame.image)))
            while window[0][0] < elapsed - _EXPOSURE_WINDOW_SECONDS:
                window.popleft()
            is_stable = np.ptp([means for _, means in window], axis=0).max() < _MAX_EXPOSURE_DRIFT
            if elapsed >= _EXPOSURE_WINDOW_SECONDS and is_stable and not find_image_defect(frame.image):
                return

    def run_capture_step(self, step: _CaptureStep) -> FrameSampler:
        """Count down, then record."""
        for frame, elapsed in self._read_frames_for(_COUNTDOWN_SECONDS):
            progress = elapsed / _COUNTDOWN_SECONDS, _COUNTDOWN_SECONDS - elapsed
            self._show_frame(frame, step.countdown_instruction, False, *progress)
        return self.record_frames(step.recording_instruction, step.seconds, step.shot_count)

    def record_frames(self, instruction: str, seconds: float | None, shot_count: int) -> FrameSampler:
        """Record for `seconds`, or for None to the end of the source."""
        source = self._source
        sampler = FrameSampler(source.name if source.is_live else Path(source.name).name, shot_count)
        duration = seconds
        if duration is None and source.reported_frame_count:
            duration = max(0, source.reported_frame_count / source.fps - self._start_time)
        for frame, elapsed in self._read_frames_for(seconds or np.inf):
            sampler.add_frame(frame, self.zone)
            completed_fraction = elapsed / duration if duration else None
            remaining_seconds = seconds - elapsed if seconds and source.is_live else None
            self._show_frame(frame, instruction, True, completed_fraction, remaining_seconds)
        return sampler

    def _crop_frame(self, frame: Frame) -> np.ndarray:
        return self.zone.crop_image(frame.image) if self.zone else frame.image

    def _show_frame(
        self,
        frame: Frame,
        instruction: str,
        is_recording: bool,
        completed_fraction: float | None,
        remaining_seconds: float | None,
    ) -> None:
        locate = functools.partial(self.locator.locate_in_frame, self._crop_frame(frame)) if self.locator else None
        self._show_prompt(
            EnrollmentPrompt(
                frame.image, self.zone, instruction, is_recording, completed_fraction, remaining_seconds, locate
            )
        )

    def _read_frames_for(self, seconds: float) -> Iterator[tuple[Frame, float]]:
        """Yield each frame of the next `seconds`, with the seconds elapsed since the first of them."""
        start_time = None
        for frame in self._frames:
            start_time = frame.time if start_time is None else start_time
            self._last_frame = frame
            if frame.time - start_time >= seconds - _TIME_TOLERANCE:
                return
            yield frame, frame.time - start_time
        if self._source.is_live:
            raise SourceError(f"{self._source.name} stopped before the capture was over. Nothing was enrolled.")
