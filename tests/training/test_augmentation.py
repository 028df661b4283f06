import pytest
import torch

from edgefsl.training.augmentation import augment_images
from edgefsl.training.recipe import AugmentOptions

NO_AUGMENTATION = {"crop": 1.0, "stretch": 0.0, "flip": False, "colour": 0.0}
IMAGE = torch.randint(256, (1, 20, 20, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def augment_copies(images, size=20, **options):
    torch.manual_seed(0)
    return augment_images(images.expand(32, -1, -1, -1), AugmentOptions(**NO_AUGMENTATION | options), size).float()


@pytest.mark.parametrize("options", [{}, {"turn": 1e-6}, {"colour": 1e-7}])
def test_a_negligible_augmentation_is_the_identity(options):
    torch.testing.assert_close(augment_copies(IMAGE, **options)[:1], IMAGE.float(), atol=0.01, rtol=0)


@pytest.mark.parametrize("key", ["crop", "stretch", "shift", "turn", "shear", "colour"])
def test_images_are_augmented_independently_and_stay_in_range(key):
    images = augment_copies(IMAGE, **{key: 0.5})
    assert len(images.unique(dim=0)) > 24
    assert 0 <= images.min() <= images.max() <= 255.001


def test_about_half_are_flipped():
    flipped = (augment_copies(IMAGE, flip=True) == IMAGE.flip(2)).flatten(1).all(1)
    assert 8 < flipped.sum() < 24


def test_a_crop_stays_inside_the_image_and_keeps_the_minimum_area():
    ramp = torch.arange(20.0).view(1, 1, 20, 1).expand(1, 20, 20, 3)
    pixel_steps = augment_copies(ramp, crop=0.25)[:, 0, 1:-1, 0].diff()
    assert 0.499 < pixel_steps.min() <= pixel_steps.max() < 1.001


def test_grayscale_images_have_equal_channels():
    assert augment_copies(IMAGE, grey=1.0).std(3).max() < 1e-3


def test_a_smaller_size_is_a_crop_at_the_same_scale():
    ramp = torch.arange(20.0).view(1, 1, 20, 1).expand(1, 20, 20, 3)
    small = augment_copies(ramp, size=5)
    assert small.shape == (32, 5, 5, 3)
    torch.testing.assert_close(small[:, 0, :, 0].diff(), torch.full((32, 4), 1.0))
