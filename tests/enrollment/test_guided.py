import logging

import cv2
import numpy as np
import pytest
from media import make_background_frame, make_hand_frame, read_frames, write_video

from edgefsl import SourceError, Zone
from edgefsl.enrollment.frame_selection import FrameSampler
from edgefsl.enrollment.guided import enroll_from_source
from edgefsl.gallery.shots import decode_shot
from edgefsl.imaging.video_source import Frame, VideoSource


@pytest.fixture(scope="module")
def clip_frames(synthetic_clips):
    return {name: read_frames(path) for name, path in synthetic_clips.items()}


class SimulatedCamera:
    """A live source whose exposure ramps up, and which shows the clip that the latest prompt asks for."""

    is_live, name, source_id, fps, reported_frame_count = True, "camera 0", "camera 0", 10, None

    def __init__(self, clip_frames, empty_clip="table", hand_clip="mug", object_clip="gear", frame_count=999):
        self.clip_by_keyword = dict.fromkeys(("Clear", "empty", "exposure"), empty_clip)
        self.clip_by_keyword |= {"hand": hand_clip, "": object_clip}
        self.clip_frames, self.frame_count, self.prompts = clip_frames, frame_count, []

    def __iter__(self):
        for index in range(self.frame_count):
            instruction = self.prompts[-1].instruction if self.prompts else "exposure"
            frames = self.clip_frames[next(clip for word, clip in self.clip_by_keyword.items() if word in instruction)]
            exposure = min(1, 0.1 + index / 10)
            yield Frame(cv2.convertScaleAbs(frames[index % len(frames)], alpha=exposure), index, index / 10)

    def enroll_class(self, recognizer, name="gear", **options):
        return enroll_from_source(recognizer, name, self, show_prompt=self.prompts.append, **options)

    @property
    def steps(self):
        return list(dict.fromkeys(prompt.instruction.split()[0] for prompt in self.prompts))


def enroll_video(recognizer, frames, path, **options):
    """Enroll `frames` as the video `path`, and return the frame index of each shot."""
    with VideoSource(write_video(path, frames, fps=15)) as source:
        enroll_from_source(recognizer, "gear", source, **options)
    return [int(shot.origin.split()[-1]) for shot in recognizer.gallery.read_snapshot().classes["gear"]]


def test_only_the_first_enrollment_captures_the_background(recognizer, clip_frames):
    first, second = SimulatedCamera(clip_frames), SimulatedCamera(clip_frames, object_clip="board")
    gear, background = first.enroll_class(recognizer)
    assert first.steps == ["Waiting", "Clear", "Capturing", "Show", "Move", "Hold", "Turn"]
    assert (gear.added, gear.verdict, background.name, background.added) == (12, "good", None, 12)
    assert [report.name for report in second.enroll_class(recognizer, "board")] == ["board"]
    assert second.steps == ["Waiting", "Hold", "Turn"]
    assert [recognizer.match(frames[7]).label for frames in clip_frames.values()] == ["gear", "board", None, None]


def test_recording_starts_after_the_exposure_has_settled_and_the_countdown_has_ended(recognizer, clip_frames):
    camera = SimulatedCamera(clip_frames)
    camera.enroll_class(recognizer, background=False)
    assert sum(prompt.instruction.startswith("Waiting") for prompt in camera.prompts) >= 14
    countdown = [prompt.remaining_seconds for prompt in camera.prompts if prompt.instruction.startswith("Hold")]
    assert set(np.ceil(countdown)) == {1, 2, 3}
    assert recognizer.gallery.read_snapshot().background == []


def test_an_object_left_in_view_does_not_become_background(recognizer, clip_frames, caplog):
    with caplog.at_level(logging.WARNING):
        assert len(SimulatedCamera(clip_frames, empty_clip="gear", hand_clip="gear").enroll_class(recognizer)) == 1
    assert "empty scene looked just like 'gear'" in caplog.text
    assert recognizer.match(clip_frames["gear"][7]).label == "gear"


@pytest.mark.parametrize(("name", "offset"), [("cup", 0), ("cup", 35), ("box", 30), ("box", 90)])
def test_a_real_object_left_in_view_does_not_become_background(recognizer, test_data, name, offset):
    frames = read_frames(test_data / f"video/{name}.mp4")[::3]
    SimulatedCamera({name: frames[offset:] + frames[:offset]}, name, name, name).enroll_class(recognizer, name)
    assert recognizer.gallery.read_snapshot().background == []


def test_a_real_empty_scene_and_bare_hand_are_kept_if_the_object_enters_late(recognizer, test_data):
    cup = read_frames(test_data / "video/cup.mp4")[::3]
    empty, hand = ([retouch(frame) for frame in cup[::12]] for retouch in (make_background_frame, make_hand_frame))
    SimulatedCamera({"table": empty, "mug": hand, "gear": empty * 2 + cup[:38]}).enroll_class(recognizer, "cup")
    assert len(recognizer.gallery.read_snapshot().background) == 12
    assert [recognizer.match(frame).label for frame in (cup[20], empty[1], hand[1])] == ["cup", None, None]


def test_a_disconnected_camera_enrolls_nothing(recognizer, clip_frames):
    with pytest.raises(SourceError, match="stopped"):
        SimulatedCamera(clip_frames, frame_count=170).enroll_class(recognizer)
    assert recognizer.gallery.read_snapshot().shots == []


def test_a_covered_lens_enrolls_nothing(recognizer):
    camera = SimulatedCamera({"black": np.zeros((45, 48, 64, 3), np.uint8)}, "black", "black", "black")
    with pytest.raises(SourceError, match="lens cap"):
        camera.enroll_class(recognizer)
    assert recognizer.gallery.read_snapshot().shots == []


def test_blurred_black_and_empty_frames_are_dropped(recognizer, clip_frames, tmp_path):
    recognizer.enroll_background(clip_frames["table"][:2])
    sharp = clip_frames["gear"]
    blurred = [cv2.GaussianBlur(frame, (0, 0), 4) for frame in sharp[::6]]
    unusable = [sharp[0] * 0] * 3 + blurred + clip_frames["table"][:8]
    indices = enroll_video(recognizer, unusable + sharp, tmp_path / "take.avi", shot_count=8)
    assert len(indices) == 8
    assert min(indices) >= len(unusable)


def test_shots_come_from_the_interval_in_which_the_object_moves(recognizer, clip_frames, tmp_path):
    frames = clip_frames["gear"][:1] * 40 + clip_frames["gear"][1:21]
    assert sum(index >= 40 for index in enroll_video(recognizer, frames, tmp_path / "take.avi", shot_count=6)) >= 5


def test_the_latest_stored_zone_applies_scaled_to_its_own_source_only(recognizer, clip_frames, tmp_path):
    def enroll_and_get_size(frames, file_name, **options):
        enroll_video(recognizer, frames, tmp_path / file_name, shot_count=1, **options)
        shot_id = recognizer.gallery.read_snapshot().classes["gear"][-1].id
        return decode_shot(recognizer.gallery.read_shot_image(shot_id)).shape[1::-1]

    large = [np.hstack(pair) for pair in zip(clip_frames["mug"][:3], clip_frames["gear"][:3], strict=True)]
    small = [cv2.resize(frame, (400, 150)) for frame in large]
    assert enroll_and_get_size(large, "a.avi", zone=Zone("left", 0, 0, 100, 100)) == (100, 100)
    assert enroll_and_get_size(large, "a.avi", zone=Zone("right", 400, 0, 400, 300)) == (400, 300)
    assert enroll_and_get_size(small, "a.avi") == (200, 150)
    assert enroll_and_get_size(small, "a.avi", whole_frame=True) == (400, 150)
    assert enroll_and_get_size(small, "b.avi") == (400, 150)
    assert recognizer.match(small[0]).zone is None


def test_a_long_recording_is_sampled_evenly_in_bounded_memory(fast_model):
    sampler, image = FrameSampler("long", 12), np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    for index in range(1000):
        sampler.add_frame(Frame(image, index, index / 30), None)
    origins = [shot.origin for shot in sampler.build_candidates(fast_model).images]
    assert origins == [f"long, frame {index}" for index in range(0, 1000, 16)]
