"""An entry in MATCHERS is all that a new matcher needs."""

import numpy as np
import onnxruntime
import pytest

from edgefsl import Recognizer
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.matchers.classifier import MATCHERS
from edgefsl.matchers.metric import Metric
from edgefsl.matchers.rankers import Linear


def fit_farthest_prototype(support):
    """Rank in reverse, so that no built-in matcher gives the same prediction."""
    weight, bias = -support.prototypes[: support.class_count], np.zeros(support.class_count, np.float32)
    return Linear(weight, bias, uses_centered_input=True), Metric.create_identity(support)


@pytest.fixture
def gallery_path(monkeypatch, tmp_path, synthetic_frames):
    monkeypatch.setitem(MATCHERS, "farthest", fit_farthest_prototype)
    with Recognizer.open(tmp_path / "gallery.db", matcher="farthest") as recognizer:
        recognizer.enroll_many({name: synthetic_frames[name][:2] for name in ("gear", "board")})
    return tmp_path / "gallery.db"


def test_a_registered_matcher_is_stored_and_used(gallery_path, synthetic_frames):
    with Recognizer.open(gallery_path) as recognizer:
        assert recognizer.matcher == "farthest"
        assert recognizer.match(synthetic_frames["gear"][0]).nearest == "board"


def test_a_registered_matcher_is_frozen(gallery_path, synthetic_frames, cli, tmp_path, fast_model):
    assert cli("export", "--gallery", gallery_path, "--out", tmp_path / "frozen.onnx").exit_code == 0
    session = onnxruntime.InferenceSession(tmp_path / "frozen.onnx", providers=["CPUExecutionProvider"])
    images = np.stack(
        [resize_to_square(synthetic_frames[name][0], fast_model.input_size) for name in ("board", "gear")]
    )
    (class_indices,) = session.run(["nearest"], {session.get_inputs()[0].name: images})
    assert class_indices.tolist() == [1, 0]
