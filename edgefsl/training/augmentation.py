"""Random training augmentations, applied to a whole batch on its device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefsl.training.recipe import AugmentOptions


def augment_images(images: Tensor, options: AugmentOptions, size: int) -> Tensor:
    """Augment square `images` (B, H, W, 3), valued 0 to 255, independently. Return (B, size, size, 3)."""
    needs_interpolation = options.crop < 1 or options.stretch or options.rotation_degrees or options.shear
    if needs_interpolation or options.shift or size != images.shape[1]:  # shifts alone need no interpolation
        images = _apply_affine_transform(
            images.float(), options, size, "bilinear" if needs_interpolation else "nearest"
        )
    if options.flip:
        images = torch.where(sample_uniform(images, 0, 1) < 0.5, images.flip(2), images)
    if options.color_jitter or options.grayscale_fraction:
        images = _jitter_colors(images.float(), options)
    return images


def _apply_affine_transform(images: Tensor, options: AugmentOptions, size: int, mode: str) -> Tensor:
    def sample_symmetric(limit: float) -> Tensor:
        return sample_uniform(images, -limit, limit)

    crop_scale = (
        sample_uniform(images, options.crop, 1).sqrt() * size / images.shape[1]
    )  # a smaller size is a tighter crop
    pixel_centers = torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device)  # of pixels, from −1 to 1
    x = pixel_centers.view(1, 1, -1, 1) * crop_scale * (1 + sample_symmetric(options.stretch))
    y = pixel_centers.view(1, -1, 1, 1) * crop_scale * (1 + sample_symmetric(options.stretch))
    angle = sample_symmetric(math.radians(options.rotation_degrees))
    grid = []
    for coordinate, other_coordinate, sign in (x, y, -1), (y, x, 1):
        offset = sample_symmetric(1) * (1 - crop_scale) + sample_symmetric(2 * options.shift)
        grid.append(
            (coordinate * angle.cos() + offset)
            + other_coordinate * (sign * angle.sin() + sample_symmetric(options.shear))
        )
    warped = F.grid_sample(images.permute(0, 3, 1, 2), torch.cat(grid, 3), mode, "border", align_corners=False)
    return warped.permute(0, 2, 3, 1)


def _jitter_colors(images: Tensor, options: AugmentOptions) -> Tensor:
    brightness, contrast, saturation = (
        sample_uniform(images, 1 - options.color_jitter, 1 + options.color_jitter) for _ in range(3)
    )
    saturation = saturation * (sample_uniform(images, 0, 1) >= options.grayscale_fraction)
    gray = images.mean(3, keepdim=True)
    gain = brightness * contrast
    offset = gray * (gain * (1 - saturation)) + gray.mean((1, 2), keepdim=True) * (brightness - gain)
    return offset.addcmul(images, gain * saturation).clamp_(0, 255)


def sample_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Return one value for each image, on its device: (B, 1, 1, 1)."""
    return torch.empty(len(images), 1, 1, 1, device=images.device).uniform_(low, high)
