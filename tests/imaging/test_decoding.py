import subprocess
import sys

import cv2
import numpy as np
import pillow_heif
import pytest
from media import write_png_header
from PIL import Image, ImageOps

from edgefsl import InputError
from edgefsl.imaging import image_header
from edgefsl.imaging.decoding import find_images, find_images_by_class, read_image


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)


def save_heic(image, path, **options):
    pillow_heif.from_pillow(image).save(path, quality=90, **options)


def save_rotated_heic(image, path):
    """As a phone writes it: rotated pixels, with the orientation both in the container and in EXIF."""
    exif, rotated = Image.Exif(), image.transpose(Image.Transpose.ROTATE_90)
    exif[0x0112] = 6
    pillow_heif.encode("RGB", rotated.size, rotated.tobytes(), path, exif=exif.tobytes(), quality=90)


def save_16_bit(image, path):
    path.write_bytes(cv2.imencode(path.suffix, np.asarray(image)[..., ::-1].astype(np.uint16) * 257)[1].tobytes())


WRITERS = {
    "rotated.jpg": save_rotated,
    "rotated.png": save_rotated,
    "rotated.webp": save_rotated,
    "rotated.tif": lambda image, path: image.transpose(Image.Transpose.ROTATE_90).save(path, tiffinfo={0x0112: 6}),
    "rotated.heic": save_rotated_heic,
    "phone.HEIC": save_heic,
    "lossy.webp": lambda image, path: image.save(path, quality=90),
    "alpha.png": lambda image, path: image.convert("RGBA").save(path),
    "palette.png": lambda image, path: image.quantize().save(path),
    "16-bit.png": save_16_bit,
    "16-bit.tiff": save_16_bit,
    "cmyk.jpg": lambda image, path: image.convert("CMYK").save(path, quality=95),
    "Größe 写真.JPG": lambda image, path: image.save(path, quality=95),
    "really-a-png.jpg": lambda image, path: image.save(path, "PNG"),
}


@pytest.fixture
def image(synthetic_frames):
    return Image.fromarray(synthetic_frames["gear"][1][..., ::-1])


def measure_difference(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second)).mean()


@pytest.mark.parametrize("name", WRITERS)
def test_an_image_reads_the_same_however_it_was_saved(image, tmp_path, name):
    WRITERS[name](image, tmp_path / name)
    assert measure_difference(read_image(tmp_path / name)[..., ::-1], image) < 3
    assert tmp_path / name in find_images(tmp_path)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257)])
def test_grayscale_keeps_its_levels(image, tmp_path, suffix, dtype, scale):
    gray = np.asarray(ImageOps.grayscale(image))
    cv2.imwrite(str(tmp_path / f"gray{suffix}"), gray.astype(dtype) * scale)
    assert (read_image(tmp_path / f"gray{suffix}") == gray[..., None]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_undone(image, tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(
        read_image(tmp_path / "a.png")[..., ::-1], ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    )


def test_transparency_is_composited_over_white(tmp_path):
    Image.new("RGBA", (8, 8), (200, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (read_image(tmp_path / "clear.png") == 255).all()


def test_real_exif_orientations_agree(test_data):
    upright, *others = (read_image(path, 224) for path in sorted((test_data / "photos").glob("*.jpg")))
    assert [measure_difference(upright, other) < 6 for other in others] == [True] * 3


@pytest.mark.parametrize("name", ["large.jpg", "large.bmp"])
def test_only_an_image_above_the_full_resolution_limit_is_reduced(tmp_path, name):
    Image.new("L", (8064, 6048)).save(tmp_path / name)
    assert read_image(tmp_path / name, 224).shape == (6048, 8064, 3)
    Image.new("L", (8200, 8200)).save(tmp_path / name)
    assert {read_image(tmp_path / name, min_side).shape for min_side in (32, 1080)} == {(2050, 2050, 3)}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("baseline.jpg", {"comment": "c"}),
        ("progressive.jpg", {"progressive": True}),
        ("raw.tif", {}),
        ("big.tif", {"big_tiff": True}),
        ("rotated.tif", {"compression": "tiff_lzw", "tiffinfo": {0x0112: 6}}),
        ("image.gif", {"disposal": 2}),
        ("lossy.webp", {}),
        ("lossless.webp", {"lossless": True}),
        ("extended.webp", {"xmp": b"<x/>"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_image_above_the_host_pixel_limit_decodes_up_to_our_limit(image, tmp_path, monkeypatch, name, options):
    image.resize((1200, 900)).save(tmp_path / name, **options)
    expected = read_image(tmp_path / name)
    for host_limit in (300_000, 1_000_000):  # Pillow raises above twice the limit, and warns above the limit
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", host_limit)
        assert np.array_equal(read_image(tmp_path / name), expected)
        assert host_limit == Image.MAX_IMAGE_PIXELS
    monkeypatch.setattr(image_header, "MAX_PIXELS", 1200 * 900 - 1)
    with pytest.raises(InputError, match=f"{name}: it has over 1 megapixels"):
        read_image(tmp_path / name)


def test_decoding_leaves_pillow_settings_unchanged(image, tmp_path):
    save_heic(image, tmp_path / "a.heic")
    script = (
        "import sys; from PIL import Image; limit = Image.MAX_IMAGE_PIXELS\n"
        "from edgefsl.imaging.decoding import read_image; read_image(sys.argv[1])\n"
        "print(Image.MAX_IMAGE_PIXELS == limit, 'HEIF' in Image.OPEN)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.heic"], text=True) == "True False\n"


@pytest.mark.parametrize("name", ["phone.HEIC", "lossy.webp", "alpha.png", "cmyk.jpg", "16-bit.tiff"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.6])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_named_in_the_error(image, tmp_path, name, kept_fraction):
    path = tmp_path / name
    WRITERS[name](image, path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(InputError, match=f"{name}.*damaged"):
        read_image(path)


@pytest.mark.parametrize("side", [16_000, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    with pytest.raises(InputError, match="250 megapixels"):
        read_image(write_png_header(tmp_path / "oversized.png", side))


def test_hidden_system_and_non_image_files_are_skipped(tmp_path):
    ignored_names = [".DS_Store", "mug/._a.jpg", "mug/Thumbs.db", "mug/notes.txt", "__MACOSX/mug/a.jpg", ".git/a.png"]
    for name in [*ignored_names, "mug/a.jpg", "mug/more/b.PNG", "docs/readme.md"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "mug/more/loop").symlink_to(tmp_path / "mug")
    assert find_images_by_class(tmp_path) == {"mug": [tmp_path / "mug/a.jpg", tmp_path / "mug/more/b.PNG"]}
