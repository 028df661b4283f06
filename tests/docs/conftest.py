import shutil

import onnx
import pillow_heif
import pytest
from docs.manual import ROOT
from media import write_images, write_video
from PIL import Image
from training.toy import write_classes

EMBEDDER = """<ir_version: 8, opset_import: ["" : 17]>
mine (float[batch, 3, 32, 32] x) => (float[batch, 3, 4, 4] y)
{ y = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(x) }
"""


@pytest.fixture(scope="session")
def _example_files(tmp_path_factory, synthetic_frames):
    directory, mug = tmp_path_factory.mktemp("examples"), synthetic_frames["mug"]
    for name, frames in {
        "shots": mug[:2],
        "empty": synthetic_frames["table"][:2],
        "parts/gear": synthetic_frames["gear"][:3],
    }.items():
        write_images(directory / name, frames)
    write_images(directory / "parts/board", synthetic_frames["board"][:3])
    for name, frame in zip(("a", "b", "mug", "photo", "query"), mug[2:], strict=False):
        Image.fromarray(frame[..., ::-1]).save(directory / f"{name}.jpg")
    pillow_heif.from_pillow(Image.open(directory / "b.jpg")).save(directory / "b.heic")
    large_frames = [
        frame.repeat(2, axis=0).repeat(2, axis=1) for frame in mug
    ]  # large enough for the zones in the examples
    for name in ("clip", "mug", "cup", "bottles"):
        write_video(directory / "video.avi", large_frames).rename(directory / f"{name}.mp4")
    take_frames = synthetic_frames["table"] * 15 + [frame for frame in mug for _ in range(30)]
    write_video(directory / "video.avi", take_frames).rename(directory / "take.mp4")
    for path in write_images(directory / "kitchen/train", mug[:2]):
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.5 0.6\n")
    (directory / "kitchen/data.yaml").write_text("train: train\nnames: [mug]\n")
    write_images(directory / "compositing/backgrounds", synthetic_frames["table"][:2])
    (directory / "compositing/cutouts").mkdir()
    Image.fromarray(mug[0][..., ::-1]).convert("RGBA").save(directory / "compositing/cutouts/mug.png")
    write_classes(directory / "photos", class_count=6, image_count=4)
    for split_index, split in enumerate(("train", "val", "test")):
        write_classes(
            directory / "data/mini-imagenet" / split, class_count=6, image_count=20, first_index=6 * split_index
        )
    onnx.save(onnx.parser.parse_model(EMBEDDER), directory / "mine.onnx")
    (directory / "edgefsl.toml").write_text('[cameras.shelf]\nsource = "clip.mp4"\n')
    (directory / "recipe.toml").write_text('data.path = "photos"\nmethod.name = "protonet"\nbackbone.name = "conv4"\n')
    for name in ("calibration", "export", "models", "recipes"):
        shutil.copytree(ROOT / name, directory / name)
    return directory


@pytest.fixture
def example_directory(_example_files, enrolled_recognizer, tmp_path, monkeypatch):
    """A working directory with every file that an example names, and an enrolled default gallery, gallery.db."""
    monkeypatch.chdir(shutil.copytree(_example_files, tmp_path, dirs_exist_ok=True))
    return tmp_path
