"""A small checkpoint of each method, with random weights, and its model directories. Each is cached for the session."""

import functools
import importlib.util
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgefsl.export.model_directory import export_model_directory
from edgefsl.export.profile import Profile
from edgefsl.imaging.synthetic import generate_synthetic_images
from edgefsl.quantization import samples
from edgefsl.quantization.calibration import calibrate_model
from edgefsl.quantization.config import CalibrationConfig

METHODS = (
    "protonet siamese-pairs siamese-triplet matching baseline maml cavia "
    "inner-attention inner-graph proto-attention proto-graph"
).split()
GRAPH_VARIANTS = ["protonet", "siamese-triplet", "maml", "cavia", "inner-attention", "proto-graph"]
SIZE = 32
_BASE_IMAGES = generate_synthetic_images(6, 2 * SIZE)

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the train extra")

_temporary_directory = tempfile.TemporaryDirectory(prefix="edgefsl-tiny-")
ROOT = Path(_temporary_directory.name)


def generate_class_images(class_index, count, noise=6, seed=0):
    """Return `count` copies of one synthetic image, each with a random gain and Gaussian noise."""
    rng = np.random.default_rng([class_index, seed])
    images = (_BASE_IMAGES[class_index] * rng.uniform(0.97, 1.03) for _ in range(count))
    return [(image + rng.normal(0, noise, image.shape)).clip(0, 255).astype(np.uint8) for image in images]


@functools.cache
def get_image_directory(noise=6):
    for class_index in range(6):
        (directory := ROOT / f"images-{noise}" / f"thing{class_index}").mkdir(parents=True)
        for index, image in enumerate(generate_class_images(class_index, 6, noise)):
            cv2.imwrite(str(directory / f"{index}.png"), image)
    return directory.parent


@functools.cache
def get_checkpoint_path(method, **overrides):
    import torch
    from training.toy import build_tiny_recipe

    from edgefsl.training.checkpoint import Checkpoint, CheckpointMetadata, TrainingHistory
    from edgefsl.training.methods import build_method

    torch.manual_seed(0)
    recipe = build_tiny_recipe(method, **{"backbone__width": 16} | overrides)
    network = build_method(recipe, download=False)
    with torch.no_grad():
        for name, weight in network.named_parameters():  # breaks zero and symmetric initializations
            weight += (0.02 if name.startswith("backbone") else 0.1) * torch.randn_like(weight)
        images = torch.from_numpy(generate_synthetic_images(16, recipe.data.size))
        for _ in range(30):
            network.backbone.train()(images)
    training = TrainingHistory[type(recipe)](recipe=recipe, data="", hardware="", processes=1)
    path = ROOT / f"{'-'.join(map(str, [method, *overrides.values()]))}.safetensors"
    Checkpoint(
        network.eval(), CheckpointMetadata(training=training, trained_on=["thing0"], validated_on=[], scores=[])
    ).save(path)
    return path


def get_model_directory(method, precision="fp32"):
    if (directory := ROOT / f"{method}-{precision}").exists():
        return directory
    if precision == "int8":
        recipe = CalibrationConfig(max_drift=1.0, episodes=2, photos=16)
        calibrate_model(
            str(get_model_directory(method)),
            functools.partial(samples.load_directory_samples, get_image_directory(), seed=0),
            directory,
            recipe,
        )
    elif precision == "fp16":
        export_model_directory(str(get_model_directory(method)), directory, Profile(precision="fp16"))
    else:
        export_model_directory(str(get_checkpoint_path(method)), directory, Profile())
    return directory
