import hashlib
import io
import random
import sys
import zipfile
from contextlib import closing
from dataclasses import replace

import pytest
from gallery.helpers import FORMAT_1_DIRECTORY, copy_format_1_gallery, count_shots, make_shot, run_sql
from toy_model import write_toy_model

from edgefsl import Box, GalleryError, InputError, ModelError, Recognizer, Zone
from edgefsl.api import load_model
from edgefsl.gallery.archive import export_gallery, write_export
from edgefsl.gallery.export_delta import DeltaBase
from edgefsl.gallery.export_reader import ExportReader
from edgefsl.gallery.shots import NewScene, decode_shot
from edgefsl.gallery.store import Gallery
from edgefsl.models.embedding_model import EmbeddingModel
from edgefsl.recognizer.replacement import replace_gallery


@pytest.fixture
def model_directory(tmp_path):
    return str(write_toy_model(tmp_path / "toy"))


@pytest.fixture
def gallery(tmp_path, model_directory):
    with Gallery(tmp_path / "gallery.db") as gallery:
        gallery.update_settings({"model": model_directory})
        yield gallery


@pytest.fixture
def publisher(tmp_path, model_directory):
    with Gallery(tmp_path / "publisher.db") as gallery:
        gallery.add_shots(
            [make_shot("mug", 0), make_shot("mug", 1), make_shot("cap", 2)], settings={"model": model_directory}
        )
        yield gallery


@pytest.fixture
def embedded_images(monkeypatch):
    """The shots that any model embeds during the test."""
    images, embed = [], EmbeddingModel.embed_augmentations
    monkeypatch.setattr(
        EmbeddingModel, "embed_augmentations", lambda model, image: images.append(image) or embed(model, image)
    )
    return images


def export_to_file(gallery):
    export_gallery(gallery, path := gallery.path.with_suffix(".zip"), overwrite=True)
    return path


def copy_gallery(source, target, confirm_deletion=lambda shots: None, **options):
    with closing(ExportReader(export_to_file(source), "export")) as export:
        return replace_gallery(target, export, load_model, confirm_deletion, **options)


def read_contents(gallery):
    """Return the contents from the stored images, independently of `content_id`."""
    snapshot = gallery.read_snapshot()
    shots = [
        (
            shot.name,
            hashlib.md5(gallery.read_shot_image(shot.id)).hexdigest(),
            shot.box,
            shot.scene and (hashlib.md5(gallery.read_scene_image(shot.scene.id)).hexdigest(), shot.scene.is_complete),
        )
        for shot in snapshot.shots
    ]
    return sorted(map(repr, shots)), sorted(map(repr, snapshot.stored_zones)), snapshot.settings


def edit_randomly(gallery, rng):
    snapshot = gallery.read_snapshot()
    shot = replace(
        make_shot(rng.choice(["a", "b", "c", None]), rng.randrange(6)), box=rng.choice([None, Box(0.1, 0, 1 / 3, 1)])
    )
    scene = NewScene(make_shot(None, 100 + rng.randrange(2)).jpeg, rng.random() < 0.5)
    edits = [
        lambda: gallery.add_shots([shot]),
        lambda: gallery.add_shots([replace(shot, box=Box(rng.randrange(2) / 3, 0, 0.5, 0.5), scene=scene)]),
        lambda: gallery.store_zone(Zone(rng.choice("xy"), rng.randrange(3), 0, 4, 4, (8, 8)), "camera 0"),
        lambda: gallery.update_settings(
            {"tolerance": rng.choice([None, 0.1, 0.3]), "matcher": rng.choice([None, "linear"])}
        ),
    ]
    if snapshot.classes:
        edits.append(lambda: gallery.rename_class(rng.choice(list(snapshot.classes)), rng.choice("abc"), merge=True))
        edits.append(lambda: gallery.delete_shots([rng.choice(snapshot.shots).id]))
    if snapshot.stored_zones:
        edits.append(lambda: gallery.delete_zone(snapshot.zones[0].name))
    rng.choice(edits)()


def test_any_two_galleries_become_equal_and_the_id_tells_whether_they_are(publisher, gallery):
    rng, ids_by_contents = random.Random(0), {}
    for _ in range(25):
        for edited_gallery in rng.choices([publisher, gallery], k=3):
            edit_randomly(edited_gallery, rng)
            content_id = edited_gallery.read_snapshot().content_id
            assert (
                ids_by_contents.setdefault(
                    repr(read_contents(edited_gallery)[:2]) + repr(sorted(edited_gallery.get_settings().items())),
                    content_id,
                )
                == content_id
            )
        revision = gallery.get_revision()
        plan = copy_gallery(publisher, gallery)
        assert read_contents(gallery) == read_contents(publisher)
        assert gallery.read_snapshot().content_id == publisher.read_snapshot().content_id
        assert gallery.get_revision() == revision + plan.has_changes
        assert not copy_gallery(publisher, gallery).has_changes
        scene_count = len({shot.scene for shot in gallery.read_snapshot().shots if shot.scene})
        assert run_sql(gallery.path, "SELECT count(*) FROM scenes") == [(scene_count,)]
    assert len(set(ids_by_contents.values())) == len(ids_by_contents)


def test_a_delta_has_only_the_new_images_and_gives_the_same_gallery(publisher, gallery):
    rng = random.Random(1)
    copy_gallery(publisher, gallery)
    for _ in range(25):
        base = DeltaBase.create_from_snapshot(publisher.read_snapshot())
        for _ in range(3):
            edit_randomly(publisher, rng)
        write_export(publisher, file := io.BytesIO(), base)
        plan = replace_gallery(gallery, ExportReader(file, "delta"), load_model, lambda shots: None)
        assert read_contents(gallery) == read_contents(publisher)
        with zipfile.ZipFile(file) as archive:
            digests = {
                hashlib.sha256(archive.read(name)).hexdigest() for name in archive.namelist() if "shots/" in name
            }
        assert digests == {shot.digest for shot in plan.new_shots}


def test_a_delta_for_another_base_changes_nothing(publisher, gallery):
    write_export(publisher, file := io.BytesIO(), DeltaBase.create_from_snapshot(publisher.read_snapshot()))
    with pytest.raises(InputError, match="damaged"):
        replace_gallery(gallery, ExportReader(file, "delta"), load_model, lambda shots: None)
    assert count_shots(gallery) == {}


def test_renamed_shots_keep_their_ids_and_caches_and_a_recognizer_follows(publisher, gallery, embedded_images):
    copy_gallery(publisher, gallery)
    mug_ids, image = [shot.id for shot in gallery.list_shots("mug")], decode_shot(make_shot("mug", 0).jpeg)
    gallery.store_object_cache("key", dict.fromkeys(mug_ids, b"data"))
    with Recognizer.open(gallery.path) as recognizer:
        assert recognizer.match(image).nearest == "mug"
        for old_name, new_name in (("mug", "swap"), ("cap", "mug"), ("swap", "cap")):
            publisher.rename_class(old_name, new_name)
        publisher.update_settings({"tolerance": 0.25})
        copy_gallery(publisher, gallery, confirm_deletion=pytest.fail)
        match = recognizer.match(image)
    assert (match.nearest, match.threshold) == ("cap", 0.75)
    assert [shot.id for shot in gallery.list_shots("cap")] == mug_ids
    assert gallery.read_object_cache(mug_ids, "key") == dict.fromkeys(mug_ids, b"data")
    assert len(embedded_images) == 3


def test_an_update_of_one_class_in_1000_embeds_only_that_class(publisher, gallery, embedded_images):
    publisher.add_shots(make_shot(f"part {index}", 10 + index) for index in range(998))
    copy_gallery(publisher, gallery)
    assert len(embedded_images) == 1001
    embedded_images.clear()
    with Recognizer.open(gallery.path) as recognizer:
        publisher.delete_class("part 7")
        publisher.add_shots(new_shots := [make_shot("part 7", 5000), make_shot("part 7", 5001)])
        copy_gallery(publisher, gallery)
        assert recognizer.match(decode_shot(new_shots[0].jpeg)).nearest == "part 7"
        assert len(recognizer.classes()) == 1000
    assert len(embedded_images) == len(new_shots)


def test_a_shot_enrolled_during_the_replacement_is_confirmed_too(publisher, gallery):
    gallery.add_shots([make_shot("local", 7)])
    questions = []

    def confirm_deletion(shots):
        questions.append({shot.name for shot in shots})
        if len(questions) == 1:
            gallery.add_shots([make_shot("late", 8)])

    copy_gallery(publisher, gallery, confirm_deletion)
    assert questions == [{"local"}, {"local", "late"}]


def test_a_failure_inside_the_transaction_changes_nothing(publisher, gallery, monkeypatch):
    gallery.add_shots([make_shot("local", 7), make_shot("old name", 0)])
    contents = read_contents(gallery)

    def fail_last_step(transaction):
        raise GalleryError("the disk is full")

    monkeypatch.setattr("edgefsl.gallery.store._check_stored_counts", fail_last_step)
    with pytest.raises(GalleryError, match="full"):
        copy_gallery(publisher, gallery)
    assert read_contents(gallery) == contents


def test_an_export_cannot_select_a_directory_but_the_user_can(publisher, tmp_path):
    with Gallery(tmp_path / "new.db") as gallery:
        with pytest.raises(ModelError, match="gallery set --model DIR"):
            copy_gallery(publisher, gallery)
        assert gallery.get_revision() == 0
        local_directory = str(write_toy_model(tmp_path / "models/toy"))
        copy_gallery(publisher, gallery, model_directory=local_directory)
        assert gallery.get_settings()["model"] == local_directory
        assert gallery.read_snapshot().content_id == publisher.read_snapshot().content_id


@pytest.mark.parametrize("settings", [{"model": "future"}, {"matcher": "future"}])
def test_settings_of_a_later_release_are_refused(publisher, gallery, settings):
    publisher.update_settings(settings)
    with pytest.raises((InputError, ModelError), match="Upgrade edgefsl"):
        copy_gallery(publisher, gallery)
    assert count_shots(gallery) == {}


def test_a_new_model_embeds_every_shot_before_the_change(publisher, gallery, fast_model):
    copy_gallery(publisher, gallery)
    base = DeltaBase.create_from_snapshot(publisher.read_snapshot())
    publisher.update_settings({"model": "fast"})
    write_export(publisher, file := io.BytesIO(), base)
    replace_gallery(gallery, ExportReader(file, "delta"), load_model, pytest.fail)
    assert run_sql(gallery.path, "SELECT key, count(*) FROM embeddings GROUP BY key") == [(fast_model.cache_key, 3)]


def test_a_format_1_gallery_keeps_its_shots_when_replaced_by_its_own_export(cli, tmp_path):
    with Gallery(copy_format_1_gallery(tmp_path)) as gallery:
        shots = gallery.read_snapshot().shots
        gallery_option = "--gallery", gallery.path
        result = cli("gallery", "import", FORMAT_1_DIRECTORY / "gallery.zip", "--replace", *gallery_option)
        assert result.exit_code == 0, result.stderr
        assert gallery.read_snapshot().shots == shots


def test_the_command_asks_before_it_deletes_shots_that_the_export_lacks(publisher, gallery, cli, monkeypatch):
    gallery.add_shots([make_shot("local", 7), make_shot("old name", 0)])
    arguments = "gallery", "import", export_to_file(publisher), "--replace"
    result = cli(*arguments)
    assert result.exit_code == 1 and "1 shot that the export lacks: 1 of class 'local'" in result.stderr
    assert "--yes" in result.stderr
    for answer, expected_counts in (("\n", {"local": 1, "old name": 1}), ("y\n", {"cap": 1, "mug": 2})):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", io.StringIO(answer))
            patch.setattr(sys.stdin, "isatty", lambda: True)
            result = cli(*arguments)
        assert count_shots(gallery) == expected_counts
    assert "added 2 shots, relabeled 1 shot, deleted 1 shot" in result.stdout
    gallery.add_shots([make_shot("local", 7)])
    assert cli(*arguments, "--yes").exit_code == 0 and "local" not in count_shots(gallery)
    assert publisher.read_snapshot().content_id in cli("gallery", "list").stdout
