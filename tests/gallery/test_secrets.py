import zipfile

import pytest
from gallery.helpers import copy_format_1_gallery, hold_lock, make_read_only, make_shot, run_sql

from edgefsl.gallery.archive import export_gallery
from edgefsl.gallery.database import Database
from edgefsl.gallery.shots import redact_origin
from edgefsl.gallery.store import Gallery

SECRET_ORIGIN, REDACTED_ORIGIN = "rtsp://camera:554/hunter2/1?pwd=hunter2, frame 7", "rtsp://camera:554, frame 7"


@pytest.fixture
def leaking_path(tmp_path):
    """A format 1 gallery with secrets in its origins, and in free pages."""
    path = copy_format_1_gallery(tmp_path)
    run_sql(path, "UPDATE shots SET origin = ?", SECRET_ORIGIN * 200)
    run_sql(path, "UPDATE shots SET origin = ?", SECRET_ORIGIN)
    return path


def read_origins(gallery):
    return {shot.origin for shot in gallery.read_snapshot().shots}


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (SECRET_ORIGIN, REDACTED_ORIGIN),
        ("http://admin:hunter2@10.0.0.2/video, frame 12", "http://10.0.0.2, frame 12"),
        ("https://example.com/hunter2/a.jpg", "https://example.com"),
        ("rtspsrc location=rtsp://cam/hunter2 ! appsink, frame 1", "rtspsrc location=rtsp://cam ! appsink, frame 1"),
        ("clip.mp4?signature=hunter2, frame 3", "clip.mp4, frame 3"),
        ("wow! key=1?.jpg", "wow! key=1?.jpg"),
        ("camera 0, frame 3", "camera 0, frame 3"),
        ("csi://0, frame 3", "csi://0, frame 3"),
    ],
)
def test_an_origin_keeps_only_scheme_host_port_and_frame(origin, expected):
    assert redact_origin(origin) == expected == redact_origin(expected)


def test_opening_a_gallery_erases_secrets_once_and_keeps_its_format(leaking_path):
    with Gallery(leaking_path) as gallery:
        assert read_origins(gallery) == {REDACTED_ORIGIN}
        assert len(gallery.read_snapshot().shots) == 10
    scrubbed_bytes = leaking_path.read_bytes()
    assert b"hunter2" not in scrubbed_bytes
    assert run_sql(leaking_path, "PRAGMA user_version") == [(1,)]
    assert list(leaking_path.parent.iterdir()) == [leaking_path]
    Gallery(leaking_path).close()
    assert leaking_path.read_bytes() == scrubbed_bytes


def test_an_interrupted_scrub_resumes(leaking_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Database, "vacuum_file")
        with pytest.raises(AttributeError):
            Gallery(leaking_path)
    assert b"hunter2" in leaking_path.read_bytes()
    Gallery(leaking_path).close()
    assert b"hunter2" not in leaking_path.read_bytes()


def test_a_locked_gallery_shows_no_secret(leaking_path):
    with hold_lock(leaking_path, "SELECT * FROM shots"), Gallery(leaking_path) as gallery:
        assert read_origins(gallery) == {REDACTED_ORIGIN}


def test_a_read_only_gallery_lists_and_exports_no_secret(leaking_path, tmp_path):
    make_read_only(leaking_path)
    with Gallery(leaking_path) as gallery:
        assert {shot.origin for shot in gallery.list_shots("red cross")} == {REDACTED_ORIGIN}
        export_gallery(gallery, tmp_path / "export.zip")
    assert b"hunter2" in leaking_path.read_bytes()
    with zipfile.ZipFile(tmp_path / "export.zip") as archive:
        assert b"hunter2" not in archive.read("gallery.json")


def test_a_new_shot_is_stored_without_its_secret(tmp_path):
    with Gallery(tmp_path / "new.db") as gallery:
        gallery.add_shots([make_shot("mug", origin=SECRET_ORIGIN)])
    assert b"hunter2" not in gallery.path.read_bytes()
