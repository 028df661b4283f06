"""Only `enroll` and `gallery set` store settings; the options of other commands apply to one run."""

import shlex
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from media import write_images, write_video

from edgefsl import Recognizer
from edgefsl.engines.registry import ENGINES
from edgefsl.gallery.store import Gallery

DEFAULT_SETTINGS = {"model": "fast", "matcher": "whitened", "tolerance": 0.15}


def read_settings(path):
    with closing(sqlite3.connect(path)) as connection:
        return dict(connection.execute("SELECT key, value FROM settings WHERE key != 'model_version'"))


def extract_command(text):
    """Return the arguments of the `edgefsl gallery` command that `text` suggests."""
    return shlex.split(text[text.index("edgefsl gallery ") :].splitlines()[0])[1:]


@pytest.fixture
def data_directory(synthetic_frames, tmp_path):
    for name, frames in synthetic_frames.items():
        write_images(tmp_path / "data" / name, frames[1:4:2])
    return tmp_path / "data"


@pytest.fixture
def video_path(synthetic_frames, tmp_path):
    return write_video(tmp_path / "gear.avi", synthetic_frames["gear"][:2])


def test_set_creates_a_gallery_whose_settings_enroll_keeps(cli, data_directory, tmp_path):
    assert (cli("gallery", "set").exit_code, (tmp_path / "gallery.db").exists()) == (1, False)
    assert cli("gallery", "set", "--tolerance", 0.3).stdout == "model: fast\nmatcher: whitened\ntolerance: 0.3\n"
    assert "tolerance: 0.3\n" in cli("gallery", "list").stdout
    assert cli("enroll", "gear", data_directory / "gear", "--matcher", "prototype").exit_code == 0
    expected = {"model": "fast", "matcher": "prototype", "tolerance": 0.3}
    assert cli("gallery", "set", "--json").records == [expected] == [read_settings(tmp_path / "gallery.db")]
    assert cli("recognize", data_directory / "gear", "--json").records[0]["threshold"] == 0.7


def test_an_open_recognizer_follows_set(cli, enrolled_recognizer, synthetic_frames, small_model):
    assert cli("gallery", "set", "--model", small_model, "--tolerance", 0.4).exit_code == 0
    assert enrolled_recognizer.match(synthetic_frames["gear"][1]).threshold == 0.6
    assert enrolled_recognizer.model.reference == str(small_model)


@pytest.mark.parametrize(
    "arguments",
    [
        "gallery set --model absent --tolerance 0.3",
        "gallery set --tolerance nan",
        "enroll a absent.jpg --tolerance 0.3",
    ],
)
def test_a_failed_command_stores_nothing(cli, enrolled_recognizer, arguments):
    assert cli(*arguments.split()).exit_code in (1, 2)
    assert read_settings(enrolled_recognizer.gallery.path) == DEFAULT_SETTINGS


def test_reading_commands_store_nothing(cli, enrolled_recognizer, data_directory, video_path, small_model):
    for arguments in [
        ("recognize", video_path, "--tolerance", 0.5),
        ("run", "--source", video_path, "--tolerance", 0.5),
        ("serve", "--source", video_path, "--no-replay", "--port", 0, "--tolerance", 0.5),
        ("evaluate", "--data", data_directory, "--tolerance", 0.5),
        ("gallery", "check"),
    ]:
        result = cli(*arguments, "--model", small_model, "--matcher", "prototype")
        assert result.exit_code == 0, result.stderr
        assert read_settings(enrolled_recognizer.gallery.path) == DEFAULT_SETTINGS, arguments


def test_evaluate_advises_a_command_that_stores_what_it_evaluated(cli, synthetic_frames, data_directory, tmp_path):
    gallery_path = tmp_path / "my parts.db"
    with Recognizer.open(gallery_path) as recognizer:
        recognizer.enroll_many({name: synthetic_frames[name][::2] for name in ("gear", "board")})
    arguments = "evaluate", "--data", data_directory, "--gallery", gallery_path
    options = "--matcher", "prototype-cosine", "--tolerance", 0.05
    (report,) = cli(*arguments, *options, "--json").records
    assert (report["now"]["tolerance"], report["now"]["threshold"]) == (0.05, 0.95)
    assert cli(*extract_command(cli(*arguments, *options).stdout)).exit_code == 0
    assert read_settings(gallery_path)["matcher"] == "prototype-cosine"
    assert cli(*arguments, "--json").records[0]["now"] == report["advised"]


def test_import_advises_a_command_that_applies_the_exports_settings(cli, enrolled_recognizer, video_path, tmp_path):
    cli("gallery", "export", tmp_path / "export.zip")
    cli("enroll", "gear", video_path, "--tolerance", 0.4, "--gallery", tmp_path / "other.db")
    result = cli("gallery", "import", tmp_path / "export.zip", "--gallery", tmp_path / "other.db")
    assert read_settings(tmp_path / "other.db")["tolerance"] == 0.4
    assert cli(*extract_command(result.stderr)).exit_code == 0
    assert read_settings(tmp_path / "other.db") == DEFAULT_SETTINGS


def test_the_advised_shot_deletion_applies_to_the_enrolled_gallery(
    cli, enrolled_recognizer, synthetic_frames, tmp_path
):
    frames = synthetic_frames["mug"]
    image_paths = write_images(tmp_path / "mug", [*frames[:4], frames[4] * 0])
    result = cli("enroll", "mug", *image_paths, "--gallery", tmp_path / "other.db")
    assert cli(*extract_command(result.stderr)).exit_code == 0
    assert enrolled_recognizer.classes() == {"board": 5, "gear": 5}
    with Gallery(tmp_path / "other.db") as gallery:
        assert [shot.origin for shot in gallery.list_shots("mug")] == [path.name for path in image_paths[:4]]


@pytest.mark.parametrize(("options", "uses_file_engine"), [((), True), (("--engine", "auto"), False)])
def test_engine_auto_overrides_the_settings_file(
    cli, enrolled_recognizer, video_path, tmp_path, monkeypatch, options, uses_file_engine
):
    monkeypatch.setitem(ENGINES, "custom", replace(ENGINES["onnxruntime"], display_name="Custom"))
    (tmp_path / "settings.toml").write_text('engine = "custom"')
    result = cli("run", "--source", video_path, "--config", tmp_path / "settings.toml", *options)
    assert (result.exit_code, "Engine: Custom" in result.stderr) == (0, uses_file_engine)
