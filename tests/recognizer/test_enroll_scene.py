import tracemalloc

import numpy as np
import pytest
from PIL import Image
from toy_model import write_toy_model

from edgefsl import Box, GalleryError, InputError, Recognizer
from edgefsl.gallery import store
from edgefsl.gallery.shots import SCENE_SIZE, decode_shot
from edgefsl.recognizer import shot_spool

RED, BLUE = (0, 0, 255), (255, 0, 0)
OBJECTS = [("red", Box(100, 200, 400, 200)), ("blue", Box(1500, 600, 500, 400))]


@pytest.fixture
def recognizer(tmp_path):
    with Recognizer.open(tmp_path / "gallery.db", write_toy_model(tmp_path / "toy")) as recognizer:
        yield recognizer


def draw_scene():
    image = np.full((1000, 2000, 3), 128, np.uint8)
    image[200:400, 100:500], image[600:, 1500:] = RED, BLUE
    return image


@pytest.mark.parametrize("complete", [False, True])
def test_each_box_becomes_a_cropped_shot_of_one_scene(recognizer, complete):
    reports = recognizer.enroll_scene(draw_scene(), OBJECTS, complete=complete)
    assert [(report.name, report.added) for report in reports] == [("red", 1), ("blue", 1)]
    blue, red = recognizer.gallery.read_snapshot().shots
    assert red.box == Box(0.05, 0.2, 0.2, 0.2)
    assert red.scene == blue.scene
    assert red.scene.is_complete == complete
    assert decode_shot(recognizer.gallery.read_scene_image(red.scene.id)).shape == (SCENE_SIZE // 2, SCENE_SIZE, 3)
    crop = decode_shot(recognizer.gallery.read_shot_image(red.id))
    assert crop.shape == (230, 460, 3)
    np.testing.assert_allclose(crop[20:-20, 35:-35].mean(axis=(0, 1)), RED, atol=3)


def test_boxes_refer_to_the_upright_photo(recognizer, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(draw_scene())[..., ::-1]).save(tmp_path / "rotated.jpg", exif=exif)
    recognizer.enroll_scene(tmp_path / "rotated.jpg", OBJECTS[:1])
    (shot,) = recognizer.gallery.list_shots("red")
    assert shot.origin == "rotated.jpg"
    np.testing.assert_allclose(decode_shot(recognizer.gallery.read_shot_image(shot.id))[115, 230], RED, atol=3)


def test_a_box_is_clipped_to_the_image(recognizer):
    recognizer.enroll_scene(draw_scene(), [("blue", Box(*np.float32([1500, -100, 600, 600])))])
    assert recognizer.gallery.list_shots("blue")[0].box == Box(0.75, 0, 0.25, 0.5)


def test_a_scene_without_objects_is_a_background_shot(recognizer):
    (report,) = recognizer.enroll_scene(draw_scene(), [])
    (shot,) = recognizer.gallery.read_snapshot().background
    assert (report.name, shot.box, shot.scene) == (None, None, None)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ([*OBJECTS, ("red", Box(2000, 0, 10, 10))], "2000,0,10,10 of 'red' lies outside the 2000x1000 image"),
        ([("red", (1, 2, 3, 4))], "pairs"),
        (OBJECTS[0], "pairs"),
        (dict(OBJECTS), "pairs"),
        (None, "got NoneType"),
        ([(None, OBJECTS[0][1])], "must be text"),
        ([], "at least one box"),
    ],
)
def test_invalid_objects_enroll_nothing(recognizer, objects, message):
    with pytest.raises(InputError, match=message):
        recognizer.enroll_scene(draw_scene(), objects, complete=False)
    assert not recognizer.gallery.read_snapshot().shots


def test_a_limit_is_refused_before_any_image_is_read(recognizer, monkeypatch):
    monkeypatch.setattr(store, "MAX_SHOTS", 3)
    with pytest.raises(GalleryError, match="would make 4"):
        recognizer.enroll_scenes([("missing.jpg", OBJECTS)] * 2)


def test_many_scenes_are_not_held_in_memory(recognizer, monkeypatch):
    monkeypatch.setattr(shot_spool, "_MAX_MEMORY_BYTES", 100_000)
    noise = np.random.default_rng(0).integers(0, 256, (300, 600, 3), np.uint8)
    scenes = [(noise[:, index : index + 500], [("noise", Box(0, 0, 30, 30))]) for index in range(60)]
    recognizer.enroll_scenes(scenes[:1])
    tracemalloc.start()
    try:
        recognizer.enroll_scenes(scenes[1:])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len({shot.scene for shot in recognizer.gallery.list_shots("noise")}) == len(scenes)
    assert peak_bytes < recognizer.gallery.path.stat().st_size / 3
    assert sorted(path.name for path in recognizer.gallery.path.parent.iterdir()) == ["gallery.db", "toy"]
