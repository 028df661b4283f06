"""One registry entry is enough for the command line to list and accept a matcher or an engine."""

import pytest
from media import write_images

from edgefsl.engines.onnx_engine import OnnxEngine
from edgefsl.engines.registry import ENGINES, EngineSpec
from edgefsl.matchers.classifier import MATCHERS


@pytest.fixture
def image_path(enrolled_recognizer, synthetic_frames, tmp_path):
    return write_images(tmp_path / "queries", synthetic_frames["gear"][:1])[0]


def test_a_registered_matcher_is_listed_and_used(cli, image_path, monkeypatch):
    supports = []

    def fit_matcher(support):
        supports.append(support)
        return MATCHERS["whitened"](support)

    assert cli("recognize", image_path, "--matcher", "custom").exit_code == 2
    monkeypatch.setitem(MATCHERS, "custom", fit_matcher)
    assert cli("recognize", image_path, "--matcher", "custom", "--json").records[0]["label"] == "gear"
    assert len(supports) == 1
    for command in ("enroll", "recognize", "run", "serve", "evaluate", "gallery check", "gallery set"):
        assert "custom" in cli(*command.split(), "--help").stdout, command


def test_a_registered_engine_is_listed_and_used(cli, image_path, monkeypatch):
    engines = []

    def open_engine(graph, limits):
        engines.append(OnnxEngine(graph))
        return engines[-1]

    assert cli("recognize", image_path, "--engine", "custom").exit_code == 2
    assert cli("bench", "--engine", "custom").exit_code == 2
    monkeypatch.setitem(ENGINES, "custom", EngineSpec("Custom", open_engine))
    assert cli("recognize", image_path, "--engine", "custom", "--json").records[0]["label"] == "gear"
    assert engines
    assert "absent does not exist" in cli("bench", "--engine", "custom", "--model", "absent").stderr
    for command in ("recognize", "bench"):
        assert "custom" in cli(command, "--help").stdout, command
