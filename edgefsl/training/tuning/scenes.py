"""Strong augmentation of a batch on its device: another view, scale, background, lighting and resolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefsl.training.augmentation import sample_uniform

_COMPOSITED_FRACTION = 0.5  # the others fill the frame, as a detector's crop does
_PLAIN_BACKGROUND_FRACTION = 0.6
_LOW_RESOLUTION_FRACTION = 0.3
_GRAY_FRACTION = 0.03


def render_scenes(images: Tensor, size: int) -> Tensor:
    """Return one random scene (B, size, size, 3) for each of the square `images` (B, H, W, 3), valued 0 to 255."""
    pixels = images.permute(0, 3, 1, 2).float() / 255
    is_composited = _sample_flags(pixels, _COMPOSITED_FRACTION)
    extent = torch.where(is_composited, sample_uniform(pixels, 0.9, 1.9), sample_uniform(pixels, 0.55, 1.05))
    x, y = _sample_homography(pixels, extent, size)
    foreground = F.grid_sample(pixels, torch.stack([x, y], dim=4)[:, 0], padding_mode="reflection", align_corners=False)
    alpha = (8 * (1 - x.abs() ** 4 - y.abs() ** 4)).clamp(0, 1)  # a superellipse with a soft edge
    alpha = torch.where(is_composited, alpha, 1)
    scenes = _sample_backgrounds(pixels, size).lerp(foreground, alpha)
    return 255 * _randomize_camera(_randomize_lighting(scenes)).clamp(0, 1).permute(0, 2, 3, 1)


def _sample_homography(pixels: Tensor, extent: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the source coordinates (B, 1, size, size) of each pixel. `extent` is the frame's side in image sides."""
    centers = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=pixels.device)
    columns, rows = centers.view(1, 1, 1, -1), centers.view(1, 1, -1, 1)
    depth = 1 + sample_uniform(pixels, -0.2, 0.2) * columns + sample_uniform(pixels, -0.2, 0.2) * rows
    stretch, angle = _sample_normal(pixels, 0.15).exp(), _sample_normal(pixels, 0.3)
    x, y = columns * extent * stretch / depth, rows * extent / stretch / depth
    x_offset, y_offset = (sample_uniform(pixels, -0.7, 0.7) * ((1 - extent).abs() + 0.1) for _ in range(2))
    return x * angle.cos() - y * angle.sin() + x_offset, x * angle.sin() + y * angle.cos() + y_offset


def _sample_backgrounds(pixels: Tensor, size: int) -> Tensor:
    """Return a random image of the batch for each one, or a smooth gradient of that image's colors."""
    others = pixels[torch.randint(len(pixels), (len(pixels),), device=pixels.device)]
    others = _resize_images(others, size).flip(2)
    gradients = _resize_images(F.adaptive_avg_pool2d(others, 2), size) * sample_uniform(pixels, 0.5, 1.8)
    return torch.where(_sample_flags(pixels, _PLAIN_BACKGROUND_FRACTION), gradients.clamp(0, 1), others)


def _randomize_lighting(scenes: Tensor) -> Tensor:
    temperature = _sample_normal(scenes, 0.07) * torch.linspace(1, -1, 3, device=scenes.device).view(3, 1, 1)
    illumination = _resize_images(0.15 * torch.randn(len(scenes), 1, 3, 3, device=scenes.device), scenes.shape[2])
    gain = (_sample_normal(scenes, 0.25) + temperature + illumination).exp()
    scenes = scenes.clamp_min(1e-4) ** _sample_normal(scenes, 0.2).exp() * gain
    saturation = torch.where(_sample_flags(scenes, _GRAY_FRACTION), 0, sample_uniform(scenes, 0.7, 1.25))
    return scenes.mean(1, keepdim=True).lerp(scenes, saturation)


def _randomize_camera(scenes: Tensor) -> Tensor:
    """Blur some scenes as if they were small crops, and add sensor noise."""
    blurred = _resize_images(F.avg_pool2d(scenes, 3), scenes.shape[2])
    blur = torch.where(_sample_flags(scenes, _LOW_RESOLUTION_FRACTION), 1, sample_uniform(scenes, 0, 0.5))
    return scenes.lerp(blurred, blur) + 0.03 * sample_uniform(scenes, 0, 1) ** 3 * torch.randn_like(scenes[:, :1])


def _resize_images(pixels: Tensor, size: int) -> Tensor:
    return F.interpolate(pixels, size, mode="bilinear")


def _sample_normal(batch: Tensor, deviation: float) -> Tensor:
    return batch.new_empty(len(batch), 1, 1, 1).normal_(0, deviation)


def _sample_flags(batch: Tensor, probability: float) -> Tensor:
    return sample_uniform(batch, 0, 1) < probability
