"""Size and color evidence, for classes whose shots crossed the camera's view."""

import cv2
import numpy as np
import pytest

from edgefsl import Box, Detection
from edgefsl.imaging.synthetic import generate_synthetic_image
from edgefsl.live.view_prior import ViewPrior, measure_features
from edgefsl.recognizer.shot_loader import CroppedImage

WIDTH, HEIGHT = 320, 180
CLASSES = {"small": ((0, 200, 230), 14), "large": ((0, 140, 250), 26), "green": ((40, 170, 40), 20)}  # color, radius


def draw_ball(color, radius, x=160, view_seed=0):
    image = cv2.resize(generate_synthetic_image(view_seed), (WIDTH, HEIGHT))
    box = np.array([x - radius, 90 - radius, 2 * radius, 2 * radius], float)
    return cv2.circle(image, (x, 90), radius, color, cv2.FILLED), box


@pytest.fixture
def get_score(recognizer):
    """A function that returns the adjusted score of a ball whose nearest class is `name`."""

    def enroll_ball(color, radius, x):
        image, box = draw_ball(color, radius, x)
        return CroppedImage(image, "take", box=Box(*box).scale_axes(1 / WIDTH, 1 / HEIGHT))

    def adjust_score(name, score, *ball, **options):
        image, box = draw_ball(*ball, **options)
        prior.set_view(image)
        embedding, detection = detector.embed_boxes(image, box[None])[0], Detection(Box(*box), None, name, score)
        adjusted = prior.adjust_detection(detection, 1.0, embedding, measure_features(image, box))
        return adjusted.score if adjusted.nearest == name else adjusted.label

    shots = {name: [enroll_ball(*ball, x) for x in (80, 160, 240)] for name, ball in CLASSES.items()}
    recognizer.enroll_many(shots | {"handheld": [enroll_ball((200, 0, 0), size, 5 * size) for size in (15, 25, 40)]})
    views = [draw_ball(*CLASSES["green"], x) for x in (60, 260)]  # a track that the console filed
    recognizer.enroll_scenes([(image, [("green", Box(*box))]) for image, box in views], complete=False)
    prior, detector = ViewPrior(), recognizer.get_detector()
    prior.set_detector(detector, recognizer.gallery)
    return adjust_score


def test_size_and_color_shift_the_score_only_of_a_class_that_crossed_this_view(get_score):
    color, radius = CLASSES["green"]
    assert get_score("green", 0.6, color, radius) > 0.85
    assert get_score("green", 0.95, color, 2 * radius) < 0.85
    assert get_score("small", 0.6, *CLASSES["large"]) == "large"
    assert get_score("green", 0.95, color, 2 * radius, view_seed=1) == 0.95
    assert get_score("handheld", 0.95, (200, 0, 0), 60) == 0.95
