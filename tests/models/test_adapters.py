"""Adaptations, and the fits that galleries store of them.

`release_0_2_0/` was written by edgefsl 0.2.0: a MAML and a CAVIA model with random weights, a gallery of two classes
for each, and that release's matches for three queries. Never regenerate it with a later release.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from edgefsl.models.adapters import Adaptation, LastLayer

RELEASE_DIRECTORY = Path(__file__).with_name("release_0_2_0")


def test_an_adaptation_is_stored_under_stable_array_names():
    context, kernel, weight, center = (np.full(2, value, np.float32) for value in range(4))
    arrays = Adaptation({"context": context}, {"block/conv.weight": kernel}, LastLayer(weight, center)).to_arrays()
    assert list(arrays) == ["inputs/context", "weights/block/conv.weight", "last_layer/weight", "last_layer/centre"]
    restored = Adaptation.from_arrays(arrays)
    assert restored.inputs["context"] is context and restored.weights["block/conv.weight"] is kernel
    assert restored.last_layer.weight is weight and restored.last_layer.center is center
    assert Adaptation.from_arrays({}) == Adaptation()


@pytest.mark.parametrize("method", ["maml", "cavia"])
def test_a_gallery_from_0_2_0_recognizes_without_torch(run_without_torch, tmp_path, monkeypatch, method):
    monkeypatch.chdir(shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release"))
    expected = json.loads(Path("expected.json").read_text())[method]
    for _ in range(2):  # the second run reads the fit that the first one stored
        result = run_without_torch("recognize", *sorted(Path().glob("*.png")), "--gallery", f"{method}.db", "--json")
        assert result.returncode == 0, result.stderr
        matches = [json.loads(line) for line in result.stdout.splitlines()]
        assert [match["label"] for match in matches] == [match["label"] for match in expected]
        assert [match["score"] for match in matches] == pytest.approx([match["score"] for match in expected], abs=0.02)
