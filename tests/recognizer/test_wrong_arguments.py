"""Every public call, with any arguments, either succeeds or raises an edgefsl error; for a wrong type, InputError."""

import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from public_api import list_public_calls
from toy_model import write_toy_model

import edgefsl
from edgefsl import Box, Detection, EdgeFSLError, InputError, Match, Pipeline, Recognizer, Zone

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
ZONE = Zone("left", 0, 0, 16, 32)
OBJECTS = [("a", Box(4, 4, 20, 20))]
ODD_VALUES = [
    *(None, True, 0, -1, 3, 10**400, 0.3, float("nan"), float("inf"), 1j, np.int64(2), np.float32(0.25)),
    *("", " ", "missing", "a\0b", "\ud800", "x" * 5000, "~missing-user/x", b"bytes", Path("missing"), Path()),
    *([], (), {}, [None], [[]], [1, 2], (1, 2, 3, 4), {"a": None}, {1: 2}, {"a"}, range(3), object()),
    *(IMAGE, IMAGE[0, 0], IMAGE[:0], IMAGE / 2, np.array(1), np.array(None), IMAGE[None], IMAGE.transpose(2, 0, 1)),
    *([IMAGE, None], [(IMAGE, 3)], [(IMAGE, None, None)], [("a", None)], [(None, Box(0, 0, 4, 4))], [("a", "b")]),
    *(ZONE, Zone("far", 900, 900, 5, 5), Zone("", 0, 0, 1, 1), Box(0, 0, 4, 4), [Box(-900, 0, 4, 4)]),
]
RECOGNIZER = object()  # stands for the test's recognizer
REGION_ARGUMENTS = {"zone": "left", "source_id": 0}
# Valid arguments for every parameter of every public call. A name without a dot is an attribute of the package.
CALLS = {
    "Box": {"x": 0, "y": 0, "width": 4, "height": 4},
    "Zone": {"name": "a", "x": 0, "y": 0, "width": 4, "height": 4, "frame": (8, 8)},
    "Recognizer.open": {
        "gallery": "other.db",
        "model": "toy",
        "matcher": "prototype",
        "tolerance": 0.1,
        "engine": "onnxruntime",
        "create": True,
    },
    "Recognizer.enroll": {"name": "a", "shots": [IMAGE], **REGION_ARGUMENTS},
    "Recognizer.enroll_background": {"shots": [IMAGE], **REGION_ARGUMENTS},
    "Recognizer.enroll_many": {"shots_by_class": {"a": IMAGE}, "progress": lambda *_: None, **REGION_ARGUMENTS},
    "Recognizer.enroll_scene": {"image": IMAGE, "objects": OBJECTS, "complete": True},
    "Recognizer.enroll_scenes": {"scenes": [(IMAGE, OBJECTS)], "complete": True, "progress": lambda *_: None},
    "Recognizer.match": {"image": IMAGE, "top_k": 2, **REGION_ARGUMENTS},
    "Recognizer.match_many": {"regions": [IMAGE], "top_k": 2, **REGION_ARGUMENTS},
    "Recognizer.embed": {"images": [IMAGE], **REGION_ARGUMENTS},
    "Recognizer.detect": {"image": IMAGE, **REGION_ARGUMENTS},
    "Recognizer.rename": {"old": "a", "new": "a", "merge": False},
    "Recognizer.delete": {"name": "a"},
    "Pipeline": {
        "recognizer": RECOGNIZER,
        "detect": False,
        "zones": ["left"],
        "name_after": 0,
        "unknown_after": 1,
        "allow_for_hands": True,
        "left_after": 1,
    },
    "Pipeline.process_frame": {"image": IMAGE, "timestamp": 0},
    "Pipeline.iterate_events": {"source": [IMAGE], "fps": 30, "with_frames": True},
    "draw_results": {
        "image": IMAGE,
        "results": [Match("a", "a", 1, 0.5, "left"), Detection(Box(0, 0, 4, 4), "a", "a", 1)],
        "zones": [ZONE],
    },
}


def run_call(recognizer, name, arguments):
    owner_name, _, attribute = name.rpartition(".")
    owner = Pipeline(recognizer) if owner_name == "Pipeline" else recognizer if owner_name else edgefsl
    arguments = {parameter: recognizer if value is RECOGNIZER else value for parameter, value in arguments.items()}
    result = getattr(owner, attribute)(**arguments)
    if isinstance(result, Pipeline):  # it resolves its zones at the first frame
        result.process_frame(IMAGE)
    elif isinstance(result, Recognizer):
        result.close()
    elif isinstance(result, Iterator):
        list(result)


@pytest.fixture
def toy_recognizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Recognizer.open("toy.db", write_toy_model(tmp_path / "toy")) as recognizer:
        recognizer.enroll_many({"a": IMAGE, "b": ~IMAGE}, zone=ZONE)
        yield recognizer


def test_the_table_covers_the_public_api():
    signatures = {name: set(signature.parameters) for name, signature in list_public_calls().items()}
    assert {name: set(arguments) for name, arguments in CALLS.items()} == {
        name: names for name, names in signatures.items() if names
    }


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_type_raises_input_error_and_changes_nothing(toy_recognizer, name):
    revision = toy_recognizer.gallery.get_revision()
    for parameter in CALLS[name]:
        with pytest.raises(InputError):
            run_call(toy_recognizer, name, CALLS[name] | {parameter: object()})
    assert toy_recognizer.gallery.get_revision() == revision
    run_call(toy_recognizer, name, CALLS[name])


@pytest.mark.parametrize("name", CALLS)
def test_no_argument_raises_a_foreign_exception(toy_recognizer, name):
    rng, parameters = random.Random(0), list(CALLS[name])
    changes = [{parameter: value} for parameter in parameters for value in ODD_VALUES]
    changes += [{parameter: rng.choice(ODD_VALUES) for parameter in rng.choices(parameters, k=2)} for _ in range(30)]
    failures = []
    for change in changes:
        if isinstance(change.get("source"), int | np.integer):  # would open a camera of this machine
            continue
        try:
            with suppress(EdgeFSLError):
                run_call(toy_recognizer, name, CALLS[name] | change)
        except Exception as error:
            failures.append(f"{repr(change)[:100]}: {repr(error)[:150]}")
    assert not failures, "\n".join(failures)
