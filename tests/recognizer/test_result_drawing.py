import numpy as np
import pytest

from edgefsl import Box, Detection
from edgefsl.imaging.drawing import GRAY, get_label_color
from edgefsl.recognizer.result_drawing import draw_detections

BLACK_IMAGE = np.zeros((240, 320, 3), np.uint8)


def draw_label(label, box=(50, 60, 80, 90), image=BLACK_IMAGE, **options):
    return draw_detections(image, [Detection(Box(*box), label, label, 0.9)], **options)


def test_a_box_has_the_color_of_its_label_and_the_input_is_unchanged():
    assert tuple(draw_label("mug")[100, 50]) == get_label_color("mug") != get_label_color("gear")
    assert tuple(draw_label(None)[149, 100]) == GRAY
    assert not draw_label("mug")[70:140, 60:120].any()
    assert not BLACK_IMAGE.any()


@pytest.mark.parametrize("labels", [("gâteau", "gäteau"), ("чашка", "чайка"), ("unknown", None)])
def test_distinct_labels_have_distinct_captions(labels):
    first_mask, second_mask = (draw_label(label).min(axis=2) > 200 for label in labels)
    assert not np.array_equal(first_mask, second_mask)


def test_counts_are_drawn_at_the_top_right():
    image = draw_detections(BLACK_IMAGE, [], {None: 7, "mug": 3} | {f"class {index}": 1 for index in range(1000)})
    assert tuple(image[0, -1]) == get_label_color("mug")
    assert not image[:, :160].any()


@pytest.mark.parametrize("seed", range(20))
def test_any_box_and_label_can_be_drawn_on_any_image(seed):
    rng = np.random.default_rng(seed)
    image = np.zeros((*rng.integers(1, 60, 2), 3), np.uint8)[:, ::-1]
    box = (*rng.uniform(-20, 0, 2), *(21 + 10 ** rng.uniform(0, 12, 2)))
    label = "W\n" * int(rng.integers(1, 100))
    assert draw_label(label, box, image, counts={label: 1}).any()


def test_a_box_outside_the_image_is_not_drawn():
    assert not draw_label("mug", (400, 10, 20, 20)).any()
