"""Input within the limits works and input beyond them is rejected, in a process limited to 2 GB of memory."""

import json
import resource
import subprocess
import zipfile

import numpy as np
import pytest
from media import write_png_header
from PIL import Image

from edgefsl import GalleryError
from edgefsl.gallery.shots import MAX_NAME_LENGTH
from edgefsl.gallery.store import MAX_BACKGROUND_SHOTS, MAX_CLASSES, MAX_SHOTS
from edgefsl.imaging.decoding import MAX_PIXELS
from edgefsl.live.settings import MAX_CAMERAS, MAX_ZONES
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.server.security import MAX_IMAGE_BYTES


@pytest.fixture
def run_with_memory_limit(edgefsl_command, enrolled_recognizer):
    def run_command(*arguments):
        def limit_memory():
            resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

        return subprocess.run(
            [*edgefsl_command, *map(str, arguments)], capture_output=True, text=True, preexec_fn=limit_memory
        )

    return run_command


@pytest.mark.parametrize("suffix", [".jpg", pytest.param(".png", marks=pytest.mark.slow)])
def test_a_200_megapixel_image_is_recognized(run_with_memory_limit, synthetic_frames, tmp_path, suffix):
    image = Image.fromarray(synthetic_frames["gear"][1][..., ::-1]).resize((16320, 12240), Image.Resampling.BILINEAR)
    image.save(tmp_path / f"phone{suffix}", compress_level=1)
    result = run_with_memory_limit("recognize", "--json", *[tmp_path / f"phone{suffix}"] * 3)
    assert [json.loads(line)["label"] for line in result.stdout.splitlines()] == ["gear"] * 3
    assert (result.returncode, "Warning" in result.stderr) == (0, False)


def test_the_manual_states_the_limits(pytestconfig):
    page = (pytestconfig.rootpath / "docs/cli.md").read_text()
    for phrase in (
        f"{MAX_PIXELS // 10**6} megapixels",
        f"{MAX_IMAGE_BYTES // 10**6} MB",
        f"{MAX_NAME_LENGTH} characters",
        f"{MAX_CLASSES:,} classes, {MAX_BACKGROUND_SHOTS:,} background shots, {MAX_SHOTS:,} shots",
        f"{MAX_CAMERAS} sources, with {MAX_ZONES} zones each",
    ):
        assert phrase in page


def test_input_beyond_a_limit_is_rejected(run_with_memory_limit, synthetic_frames, tmp_path):
    with zipfile.ZipFile(tmp_path / "oversized.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("gallery.json", b" " * (129 << 20))
    image = write_png_header(tmp_path / "oversized.png", 100_000)
    for arguments, message in (
        (["recognize", image], "250 megapixels"),
        (["enroll", "x" * 100_000, image], "200 characters"),
        (["gallery", "import", tmp_path / "oversized.zip"], "larger than 128 MB"),
    ):
        result = run_with_memory_limit(*arguments)
        assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)


def test_too_many_classes_or_shots_are_rejected_before_any_is_read(enrolled_recognizer, monkeypatch):
    monkeypatch.delattr(EmbeddingModel, "embed_augmentations")
    monkeypatch.delattr("edgefsl.recognizer.shot_loader.encode_shot")
    shot = np.zeros((8, 8, 3), np.uint8)
    for shots_by_class, message in (
        ({str(index): [shot] for index in range(MAX_CLASSES - 1)}, "5,000 classes"),
        ({None: [shot] * (MAX_BACKGROUND_SHOTS + 1)}, "5,000 background shots"),
        ({"gear": [shot] * (MAX_SHOTS - 9)}, "100,000 shots"),
    ):
        with pytest.raises(GalleryError, match=message):
            enrolled_recognizer.enroll_many(shots_by_class)


def test_an_iterator_beyond_a_limit_is_rejected_before_it_is_embedded(enrolled_recognizer, monkeypatch):
    monkeypatch.delattr(EmbeddingModel, "embed_augmentations")
    with pytest.raises(GalleryError, match="5,000 background shots"):
        enrolled_recognizer.enroll_background(np.zeros((8, 8, 3), np.uint8) for _ in range(MAX_BACKGROUND_SHOTS + 1))
