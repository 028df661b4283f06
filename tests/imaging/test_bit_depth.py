"""Data of 8 to 16 significant bits in 16-bit files."""

import os
import struct
import subprocess
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from edgefsl import InputError
from edgefsl.imaging.conversion import convert_to_bgr
from edgefsl.imaging.decoding import read_image

FORMATS = [(".png", 1), (".png", 3), (".tif", 1), (".tif", 3), (".pnm", 1), (".pnm", 3)]


def generate_samples(max_sample, channel_count=1):
    samples = np.random.default_rng(0).integers(0, max_sample + 1, (30, 40, channel_count), np.uint16)
    samples[0, 0] = max_sample
    return samples


def write_samples(path, samples):
    assert cv2.imwrite(str(path), samples)
    return path


def write_declared(path, samples, bit_depth):
    """Write `samples` unchanged, with `bit_depth` in the metadata. A TIFF must have one channel."""
    if path.suffix == ".png":
        encoded, chunk = cv2.imencode(".png", samples)[1].tobytes(), b"sBIT" + bytes([bit_depth] * samples.shape[2])
        chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        path.write_bytes(encoded[:33] + chunk + encoded[33:])
    elif path.suffix == ".tif":
        Image.fromarray(samples[..., 0]).save(path, tiffinfo={281: 2**bit_depth - 1})
    else:
        path.write_bytes(cv2.imencode(".pnm", samples)[1].tobytes().replace(b"65535", b"%d" % (2**bit_depth - 1), 1))
    return path


def assert_scaled(actual, samples, bit_depth):
    assert np.abs(actual - samples * (255 / (2**bit_depth - 1))).max() <= 1


@pytest.mark.parametrize(("suffix", "channel_count"), FORMATS)
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_an_undeclared_bit_depth_is_inferred(tmp_path, caplog, suffix, channel_count, bit_depth):
    samples = generate_samples(int(0.95 * 2**bit_depth), channel_count)
    path = write_samples(tmp_path / f"image{suffix}", samples)
    assert_scaled(read_image(path), samples, bit_depth)
    with Image.open(path) as image:
        assert_scaled(convert_to_bgr(image), samples, bit_depth)
    assert caplog.text == ""


@pytest.mark.parametrize(("suffix", "channel_count"), [entry for entry in FORMATS if entry != (".tif", 3)])
@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_a_declared_bit_depth_keeps_a_dark_image_dark(tmp_path, caplog, suffix, channel_count, bit_depth):
    samples = generate_samples(2**bit_depth // 4 - 1, channel_count)
    assert_scaled(read_image(write_declared(tmp_path / f"image{suffix}", samples, bit_depth)), samples, bit_depth)
    assert caplog.text == ""


@pytest.mark.parametrize("channel_count", [1, 3])
def test_a_dark_16_bit_image_is_not_brightened(tmp_path, caplog, channel_count):
    declared = generate_samples(4000, channel_count)
    assert_scaled(read_image(write_declared(tmp_path / "declared.png", declared, 16)), declared, 16)
    shifted = generate_samples(250, channel_count) << 4  # 12 bits, scaled as the PNG specification requires
    assert_scaled(read_image(write_declared(tmp_path / "shifted.png", shifted, 12)), shifted, 16)
    upscaled = generate_samples(15, channel_count) * 257
    assert_scaled(read_image(write_samples(tmp_path / "upscaled.png", upscaled)), upscaled, 16)
    assert caplog.text == ""


@pytest.mark.parametrize(("max_sample", "bit_depth"), [(2000, 12), (8000, 16), (13_000, 14), (100, 16)])
def test_an_ambiguous_bit_depth_is_reported(tmp_path, caplog, max_sample, bit_depth):
    samples = generate_samples(max_sample)
    assert_scaled(read_image(write_samples(tmp_path / "dim.png", samples)), samples, bit_depth)
    assert "dim.png: its 16-bit samples use only" in caplog.text
    assert f"read as {bit_depth}-bit" in caplog.text


@pytest.mark.parametrize("opaque_alpha", [4095, 65535])
def test_alpha_does_not_affect_the_bit_depth(tmp_path, opaque_alpha):
    samples = generate_samples(4095, 4)
    samples[:15, :, 3], samples[15:, :, 3] = opaque_alpha, 0
    actual = read_image(write_samples(tmp_path / "image.png", samples))
    assert_scaled(actual[:15], samples[:15, :, :3], 12)
    assert (actual[15:] == 255).all()


def test_uint16_arrays_and_samples_beyond_16_bits_are_refused(tmp_path):
    with pytest.raises(InputError, match="uint16"):
        convert_to_bgr(generate_samples(4095))
    Image.fromarray(np.full((8, 8), 70_000, np.int32)).save(tmp_path / "image.tif")
    with pytest.raises(InputError, match="got 70000 to 70000"):
        read_image(tmp_path / "image.tif")


@pytest.mark.skipif("EDGEFSL_RUNNER" not in os.environ, reason="needs the C++ runner: set EDGEFSL_RUNNER to its path")
def test_the_runner_refuses_what_it_would_not_scale(cli, enrolled_recognizer, tmp_path):
    assert (
        cli("export", "--gallery", enrolled_recognizer.gallery.path, "--out", tmp_path / "frozen.onnx").exit_code == 0
    )
    paths = [write_declared(tmp_path / "15-bit.pnm", generate_samples(30_000), 15)]
    for suffix, channel_count in FORMATS:
        for bit_depth in (12, 14, 16):
            samples = generate_samples(2**bit_depth - 1, channel_count)
            paths.append(write_samples(tmp_path / f"{bit_depth}-bit-{channel_count}{suffix}", samples))
    command = [os.environ["EDGEFSL_RUNNER"], tmp_path / "frozen.onnx", *paths]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert [f"{path}: expected 8-bit or full-range" in result.stderr for path in paths] == [
        not path.name.startswith("16") for path in paths
    ]
    assert (result.returncode, len(result.stdout.splitlines())) == (1, len(FORMATS))
