"""Pretraining on the cached output of a backbone's frozen layers, which hold most of a Conv-4's arithmetic."""

import math
import shutil
import tempfile

import numpy as np
import torch
from torch import Tensor

from edgefsl.errors import InputError
from edgefsl.networks.backbones import Backbone
from edgefsl.progress import ProgressTracker
from edgefsl.training.devices import DistributedContext, ImageStore, copy_to_device, create_autocast
from edgefsl.training.methods.base import Method
from edgefsl.training.recipe import Recipe
from edgefsl.training.stages import PretrainingStage, TrainingData

_BATCH_SIZES = {"cpu": 4, "cuda": 256}  # the early feature maps of a few images fill a CPU's cache


class CachedPretrainingStage(PretrainingStage):
    """Its only augmentations are the flip, and shifts and crops of the cached feature maps."""

    def __init__(self, method: Method, recipe: Recipe, data: TrainingData, track: ProgressTracker) -> None:
        super().__init__(method, recipe, data)
        self.feature_maps = compute_frozen_outputs(method.backbone, data.train_images, recipe.augment.flip, track)

    def sample_batch(self, step: int, distributed: DistributedContext) -> tuple[Tensor, Tensor]:
        seed = self.derive_seed(step, distributed.rank)
        indices, rng = self.sample_indices(seed), np.random.default_rng([*seed, 1])
        view_count, _, map_size = self.feature_maps.shape[:3]
        size = map_size * self.get_crop_size(step) // self.recipe.data.size
        max_shift = round(self.recipe.augment.shift * map_size)
        offsets = rng.integers(-max_shift, map_size - size + max_shift + 1, (2, len(indices), 1))
        rows, columns = (offsets + np.arange(size)).clip(0, map_size - 1)  # each (B, size); the border is repeated
        views = rng.integers(view_count, size=(len(indices), 1, 1))
        crops = self.feature_maps[views, indices[:, None, None], rows[:, :, None], columns[:, None]]
        labels = self.data.train_split.labels[indices]
        return copy_to_device(crops, self.device), copy_to_device(labels, self.device)

    def compute_loss(self, *batch: Tensor) -> Tensor:
        crops, labels = batch
        backbone = self.method.backbone
        with create_autocast(self.device, self.is_bfloat16_enabled):
            embeddings = backbone(crops.float().permute(0, 3, 1, 2), start_layer=backbone.frozen_layer_count)
            return self.compute_classification_loss(embeddings, labels)


@torch.no_grad()
def compute_frozen_outputs(backbone: Backbone, images: ImageStore, flip: bool, track: ProgressTracker) -> np.ndarray:
    """Return the last frozen layer's output, as float16 (views, images, H, W, C). With `flip`, view 1 is mirrored.

    The array is backed by a temporary file, because it is several times the size of the images.
    """
    layer, image_count, batch_size = backbone.frozen_layer_count, len(images.array), _BATCH_SIZES[images.device.type]
    _, channel_count, height, width = backbone.trace_layer_outputs()[0][layer].shape
    shape = (2 if flip else 1, image_count, height, width, channel_count)
    size, directory = math.prod(shape) * np.float16().itemsize, tempfile.gettempdir()
    if size > shutil.disk_usage(directory).free:  # a write to the mapping would end the process with SIGBUS
        raise InputError(f"pretrain.cache_frozen needs {size / 1e9:.1f} GB free in {directory}. Set TMPDIR elsewhere.")
    with tempfile.TemporaryFile() as file:  # the mapping outlives the descriptor
        outputs = np.memmap(file, np.float16, "w+", shape=shape)
    for start in track(range(0, image_count, batch_size), "Caching the frozen layers"):
        indices = np.arange(start, min(start + batch_size, image_count))
        batch = images[indices]
        for view_outputs, view in zip(outputs, (batch, batch.flip(2)), strict=False):
            view_outputs[indices] = backbone.forward_to_layer(view, layer).permute(0, 2, 3, 1).half().cpu().numpy()
    return outputs
