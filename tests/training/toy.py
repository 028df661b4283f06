"""Small synthetic data sets and recipes. Importing this module does not require torch."""

from pathlib import Path

import cv2
import numpy as np

from edgefsl.datasets.splits import Dataset

TINY_SETTINGS = {
    "data.size": 32,
    "backbone.name": "conv4",
    "backbone.width": 8,
    "pretrain.steps": 4,
    "pretrain.validate_every": 2,
    "pretrain.batch": 16,
    "episodes.validate_every": 2,
    "validation.episodes": 6,
}


def write_classes(directory, class_count=15, image_count=6, first_index=0):
    """Write gratings whose angle and frequency identify the class; color and phase are random."""
    y, x = np.mgrid[:32, :32]
    for class_index in range(first_index, first_index + class_count):
        rng = np.random.default_rng(class_index)
        angle, frequency = class_index * 2.4, 0.5 + 0.25 * (class_index % 3)
        (directory / f"class{class_index:02}").mkdir(parents=True)
        for image_index in range(image_count):
            wave = np.sin(frequency * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 7))
            image = rng.uniform(50, 200, 3) + 30 * wave[..., None] + rng.normal(0, 5, (32, 32, 3))
            cv2.imwrite(
                str(directory / f"class{class_index:02}" / f"{image_index}.png"), image.clip(0, 255).astype(np.uint8)
            )
    return directory


def build_tiny_settings(method):
    return TINY_SETTINGS | {"method.name": method, "episodes.steps": 0 if method == "baseline" else 4}


def build_tiny_recipe(method="protonet", data="unused", **overrides):
    """Keys are written `section__key`."""
    from edgefsl.training.recipe import parse_recipe

    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return parse_recipe({}, None, build_tiny_settings(method) | {"data.path": str(data)} | overrides)


def train_to_checkpoint(recipe, output_path, device="cpu", restart=False, report=lambda line: None):
    from edgefsl.training.pipeline import train_method
    from edgefsl.training.trainer import create_training_context

    with create_training_context(device, report=report) as context:
        return train_method(recipe, output_path, context, restart)


def run_first_episodic_step(recipe, distributed):
    import torch

    from edgefsl.training.devices import ImageStore
    from edgefsl.training.methods import build_method
    from edgefsl.training.optimizer import StageOptimizer
    from edgefsl.training.stages import EpisodicStage, TrainingData

    torch.manual_seed(0)
    split = Dataset(Path(recipe.data.path)).get_split("train")
    data = TrainingData(split, ImageStore(split.load_images(recipe.data.size), torch.device("cpu")), None, None)
    stage = EpisodicStage(build_method(recipe), recipe, data)
    StageOptimizer(stage, distributed).run_step(0)
    return stage


def format_set_options(settings):
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={value}")]
