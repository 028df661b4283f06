import pytest
from gallery.helpers import (
    FORMAT_1_DIRECTORY,
    copy_format_1_gallery,
    count_shots,
    make_read_only,
    make_shot,
    run_sql,
)

from edgefsl import GalleryError, Recognizer
from edgefsl.gallery import schema
from edgefsl.gallery.archive import export_gallery
from edgefsl.gallery.store import Gallery

FORMAT_1_COUNTS = {"Würfel/青": 4, "red cross": 4, None: 2}


def read_columns(path):
    tables = run_sql(path, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return {name: run_sql(path, "SELECT * FROM pragma_table_info(?)", name) for (name,) in tables}


@pytest.mark.parametrize("is_read_only", [False, True])
def test_reading_format_1_does_not_modify_the_file(tmp_path, is_read_only):
    path = copy_format_1_gallery(tmp_path)
    if is_read_only:
        make_read_only(path)
    original_bytes = path.read_bytes()
    with Recognizer.open(path, FORMAT_1_DIRECTORY / "model") as recognizer:
        assert count_shots(recognizer.gallery) == FORMAT_1_COUNTS
        assert recognizer.get_current_snapshot().get_zone("right").x == 48
        assert recognizer.match(FORMAT_1_DIRECTORY / "queries/0.png").label == "red cross"
        assert export_gallery(recognizer.gallery, tmp_path / "export.zip") == 10
    assert path.read_bytes() == original_bytes


def test_a_write_to_a_read_only_gallery_is_an_error(tmp_path):
    make_read_only(path := copy_format_1_gallery(tmp_path))
    with Gallery(path) as gallery, pytest.raises(GalleryError, match="permissions"):
        gallery.delete_background()


def test_the_first_change_migrates_to_the_schema_of_a_new_gallery(tmp_path):
    path = copy_format_1_gallery(tmp_path)
    with Gallery(path) as writer, Gallery(path) as reader, Gallery(tmp_path / "new.db") as new_gallery:
        stored_zones = reader.read_snapshot().stored_zones
        writer.add_shots([make_shot("mug")])
        assert count_shots(reader) == FORMAT_1_COUNTS | {"mug": 1}
        assert reader.read_snapshot().stored_zones == stored_zones
    assert read_columns(path) == read_columns(new_gallery.path)
    assert run_sql(path, "PRAGMA user_version") == [(schema.FORMAT_VERSION,)]
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("failure_index", range(len(schema.MIGRATIONS[1]) + 1))
def test_a_failed_migration_leaves_format_1_unchanged(tmp_path, monkeypatch, failure_index):
    path = copy_format_1_gallery(tmp_path)
    original_bytes = path.read_bytes()
    monkeypatch.setitem(schema.MIGRATIONS, 1, (*schema.MIGRATIONS[1][:failure_index], "SELECT * FROM missing_table"))
    with Gallery(path) as gallery:
        with pytest.raises(GalleryError, match="missing_table"):
            gallery.delete_background()
        assert count_shots(gallery) == FORMAT_1_COUNTS
    assert path.read_bytes() == original_bytes
