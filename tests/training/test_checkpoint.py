import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from training.toy import build_tiny_recipe, train_to_checkpoint

from edgefsl.errors import InputError
from edgefsl.training.checkpoint import Checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def checkpoint(image_directory, path):
    return train_to_checkpoint(build_tiny_recipe("proto-graph", image_directory), path, "cpu")


def test_a_checkpoint_round_trips_and_contains_no_directory(checkpoint, path, image_directory):
    loaded = Checkpoint.load(path)
    assert loaded.metadata.model_dump() == checkpoint.metadata.model_dump()
    torch.testing.assert_close(loaded.method.state_dict(), checkpoint.method.state_dict(), rtol=0, atol=0)
    assert str(image_directory.parent).encode() not in path.read_bytes()


def test_a_new_score_replaces_only_the_one_for_the_same_episodes(checkpoint):
    (first,) = checkpoint.metadata.scores
    checkpoint.record_score(first.model_copy(update={"shots": 2}))
    checkpoint.record_score(first.model_copy(update={"shots": 2, "accuracy": 1.0}))
    assert [(score.shots, score.accuracy) for score in checkpoint.metadata.scores] == [(1, first.accuracy), (2, 1.0)]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-9], "damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b"proto-graph", b"inner-graph"), "checksum"),
        (lambda data: pickle.dumps({"weights": [1.0] * 99}), "Pickles are never loaded"),
    ],
)
def test_a_corrupt_file_is_rejected(checkpoint, path, corrupt, message):
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        Checkpoint.load(path)


def test_a_later_format_asks_for_an_upgrade(checkpoint, path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | {"version": "2"}
    save_file(load_file(path), path.with_name("later"), metadata)
    with pytest.raises(InputError, match=r"version 2.*Upgrade"):
        Checkpoint.load(path.with_name("later"))


def test_a_missing_or_foreign_file_is_rejected(path):
    with pytest.raises(InputError, match="is not a file"):
        Checkpoint.load(path)
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(InputError, match="is not a checkpoint"):
        Checkpoint.load(path)
