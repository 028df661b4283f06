from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from training.toy import build_tiny_recipe, train_to_checkpoint

from edgefsl.datasets.splits import Dataset
from edgefsl.errors import InputError
from edgefsl.progress import track_silently
from edgefsl.training.devices import DistributedContext, ImageStore
from edgefsl.training.frozen_cache import CachedPretrainingStage
from edgefsl.training.methods import build_method
from edgefsl.training.stages import PretrainingStage, TrainingData

CACHED = {"pretrain__cache_frozen": True, "backbone__frozen_layers": 2}
UNAUGMENTED = {"augment__crop": 1.0, "augment__stretch": 0.0, "augment__colour": 0.0, "augment__flip": False}


def build_stage(image_directory, **overrides):
    recipe = build_tiny_recipe("baseline", image_directory, **CACHED | UNAUGMENTED | overrides)
    split = Dataset(Path(image_directory)).get_split("train")
    data = TrainingData(split, ImageStore(split.load_images(32), torch.device("cpu")), None, None)
    torch.manual_seed(0)
    return CachedPretrainingStage(build_method(recipe), recipe, data, track_silently).train()


@pytest.mark.parametrize("backbone", ["conv4", "resnet12"])
def test_without_augmentation_the_loss_is_that_of_uncached_pretraining(backbone, image_directory):
    cached = build_stage(image_directory, backbone__name=backbone)
    uncached = PretrainingStage(cached.method, cached.recipe, cached.data)
    uncached.load_state_dict(cached.state_dict())
    expected, actual = (
        stage.compute_loss(*stage.sample_batch(3, DistributedContext())) for stage in (uncached.train(), cached)
    )
    assert actual.item() == pytest.approx(expected.item(), rel=2e-3)


def test_the_second_view_is_of_the_mirrored_image(image_directory):
    stage = build_stage(image_directory, augment__flip=True)
    expected = stage.method.backbone.forward_to_layer(stage.data.train_images[np.array([5])].flip(2), 2)[0]
    np.testing.assert_allclose(stage.feature_maps[1, 5], expected.permute(1, 2, 0), rtol=2e-3, atol=1e-4)


def test_crops_are_shifted_windows_of_their_own_images_maps(image_directory):
    overrides = {"pretrain__small_steps": 1, "pretrain__small_size": 24, "pretrain__batch": 48}
    stage = build_stage(image_directory, augment__flip=True, augment__shift=0.125, **overrides)
    crops, labels = stage.sample_batch(0, DistributedContext())
    indices = stage.sample_indices(stage.derive_seed(0, 0))
    assert labels.tolist() == stage.data.train_split.labels[indices].tolist()
    positions = []
    for index, crop in zip(indices, crops.numpy(), strict=True):
        padded = np.pad(stage.feature_maps[:, index], ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, crop.shape, (1, 2, 3))
        (position,) = np.argwhere((windows == crop).all((3, 4, 5, 6)))
        positions.append(position)
    assert np.ptp(positions, axis=0).tolist() == [1, 4, 4]
    assert stage.sample_batch(1, DistributedContext())[0].shape[1:3] == (8, 8)


def test_a_resumed_run_with_muon_ends_bit_for_bit_the_same(image_directory, tmp_path):
    def interrupt(line):
        if line.startswith("pretrain 2/4"):
            raise KeyboardInterrupt

    recipe = build_tiny_recipe("protonet", image_directory, pretrain__optimizer="muon", augment__shift=0.2, **CACHED)
    expected = train_to_checkpoint(recipe, tmp_path / "a.safetensors")
    with pytest.raises(KeyboardInterrupt):
        train_to_checkpoint(recipe, tmp_path / "b.safetensors", report=interrupt)
    resumed = train_to_checkpoint(recipe, tmp_path / "b.safetensors")
    assert resumed.metadata.training.validations == expected.metadata.training.validations
    torch.testing.assert_close(resumed.method.state_dict(), expected.method.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"backbone__frozen_layers": 0}, "frozen_layers above 0"), ({"pretrain__turned": 0.3}, "turned must be 0")],
)
def test_a_recipe_that_cannot_be_cached_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        build_tiny_recipe(**CACHED | overrides)


def test_a_cache_larger_than_the_free_space_is_refused(image_directory, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="GB free in"):
        build_stage(image_directory)
