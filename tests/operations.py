"""Operations that write to disk, for tests that kill them or make their disk unwritable.

Each has `prepare_files(directory)`; `run_operation(directory, send)`, which sends "ready" and then one message for each
acknowledged write; and `verify_state(directory, acknowledged)`, which must pass even if the operation was interrupted.
"""

import os

import numpy as np
from gallery.helpers import run_sql
from toy_model import write_toy_model

from edgefsl import Recognizer
from edgefsl.engines.limits import EngineLimits
from edgefsl.gallery.archive import export_gallery, import_gallery
from edgefsl.gallery.store import Gallery
from edgefsl.models.directory import read_model_directory
from edgefsl.models.pretrained import PRETRAINED_MODELS

SHOT_COUNT = 8
OLD_NAMES, NEW_NAMES = [f"old {index}" for index in range(4)], [f"new {index}" for index in range(4)]


def generate_shots(name):
    """Return noise around a pattern seeded by `name`. Noise compresses poorly, which lengthens the write."""
    rng = np.random.default_rng([*name.encode()])
    return rng.integers(0, 60, (SHOT_COUNT, 200, 200, 3), np.uint8) + rng.integers(0, 190, (1, 200, 1, 3), np.uint8)


def populate_gallery(path, names, model):
    with Recognizer.open(path, model) as recognizer:
        recognizer.enroll_many({name: generate_shots(name) for name in names})


def verify_gallery(directory, **options):
    """Assert that every class is complete and recognized and that the gallery is writable. Return the class names."""
    with Recognizer.open(directory / "gallery.db", **options) as recognizer:
        classes = recognizer.classes()
        assert set(classes.values()) <= {SHOT_COUNT}
        assert [recognizer.match(generate_shots(name)[0]).nearest for name in classes] == list(classes)
        assert recognizer.enroll("next", generate_shots("next")[0]).shots == 1
    assert run_sql(directory / "gallery.db", "PRAGMA integrity_check") == [("ok",)]
    return set(classes)


class Operation:
    def prepare_files(self, directory):
        populate_gallery(directory / "gallery.db", OLD_NAMES, write_toy_model(directory / "toy"))


class Enroll(Operation):
    def run_operation(self, directory, send):
        with Recognizer.open(directory / "gallery.db") as recognizer:
            send("ready")
            for name in NEW_NAMES:
                send(recognizer.enroll(name, generate_shots(name)).name)

    def verify_state(self, directory, acknowledged):
        assert verify_gallery(directory) >= {*OLD_NAMES, *acknowledged}


class FirstEnroll(Operation):
    def prepare_files(self, directory):
        write_toy_model(directory / "toy")

    def run_operation(self, directory, send):
        send("ready")
        populate_gallery(directory / "gallery.db", NEW_NAMES[:1], directory / "toy")
        send(NEW_NAMES[0])

    def verify_state(self, directory, acknowledged):
        assert verify_gallery(directory, model=directory / "toy") >= {*acknowledged}


class Delete(Operation):
    def run_operation(self, directory, send):
        with Gallery(directory / "gallery.db") as gallery:
            send("ready")
            for name in OLD_NAMES[:-1]:
                gallery.delete_class(name)
                send(name)

    def verify_state(self, directory, acknowledged):
        assert (
            {*OLD_NAMES[len(acknowledged) + 1 :], OLD_NAMES[-1]}
            <= verify_gallery(directory)
            <= {*OLD_NAMES} - {*acknowledged}
        )


class Import(Operation):
    def prepare_files(self, directory):
        super().prepare_files(directory)
        populate_gallery(directory / "other.db", NEW_NAMES, directory / "toy")
        with Gallery(directory / "other.db") as other:
            export_gallery(other, directory / "other.zip")

    def run_operation(self, directory, send):
        with Gallery(directory / "gallery.db") as gallery:
            send("ready")
            send(import_gallery(gallery, directory / "other.zip", ()))

    def verify_state(self, directory, acknowledged):
        assert verify_gallery(directory) in (
            [{*OLD_NAMES, *NEW_NAMES}] if acknowledged else [{*OLD_NAMES, *NEW_NAMES}, {*OLD_NAMES}]
        )


class Reembed(Operation):
    def run_operation(self, directory, send):
        send("ready")
        with Recognizer.open(directory / "gallery.db") as recognizer:
            assert recognizer.match(generate_shots(OLD_NAMES[0])[0]).label == OLD_NAMES[0]

    def prepare_files(self, directory):
        super().prepare_files(directory)
        write_toy_model(directory / "other toy", scale=-1 / 255)  # mixed embeddings would match nothing
        with Gallery(directory / "gallery.db") as gallery:
            gallery.update_settings({"model": str(directory / "other toy")})

    def verify_state(self, directory, acknowledged):
        assert verify_gallery(directory) == {*OLD_NAMES}


class Migrate(Operation):
    def prepare_files(self, directory):
        super().prepare_files(directory)
        for statement in (  # converts the gallery to format 1
            "DROP TRIGGER release_scene",
            "DROP INDEX shots_by_scene",
            *(f"ALTER TABLE shots DROP COLUMN box_{name}" for name in ("x", "y", "width", "height")),
            "ALTER TABLE shots DROP COLUMN scene_id",
            "ALTER TABLE shots DROP COLUMN relabeled",
            "DROP TABLE scenes",
            "DROP TABLE object_cache",
            "DROP TABLE zones",
            "CREATE TABLE zones (id INTEGER PRIMARY KEY, name, x, y, width, height, frame_width, frame_height)",
            "INSERT INTO zones VALUES (1, 'left', 0, 0, 9, 9, 200, 200)",
            "PRAGMA user_version = 1",
            "VACUUM",
        ):
            run_sql(directory / "gallery.db", statement)

    def run_operation(self, directory, send):
        with Recognizer.open(directory / "gallery.db") as recognizer:
            send("ready")
            send(recognizer.enroll(NEW_NAMES[0], generate_shots(NEW_NAMES[0])).name)

    def verify_state(self, directory, acknowledged):
        assert verify_gallery(directory) >= {*OLD_NAMES, *acknowledged}
        assert run_sql(directory / "gallery.db", "SELECT name, source FROM zones") == [("left", "*")]


class CacheOperation(Operation):
    def prepare_files(self, directory):
        write_toy_model(directory / "toy")

    def verify_state(self, directory, acknowledged):
        self.run_operation(directory, lambda _: None)
        assert list(directory.rglob(".edgefsl-partial-*")) == []


class Download(CacheOperation):
    def run_operation(self, directory, send):
        os.environ |= {"EDGEFSL_CACHE": str(directory / "cache"), "HF_HUB_CACHE": str(directory / "hub")}
        from huggingface_hub import constants, file_download  # noqa: F401  (imported before the timed section)

        assert constants.ENDPOINT.startswith("http://127.0.0.1")
        send("ready")
        assert PRETRAINED_MODELS["fast"].load_graph() == read_model_directory(PRETRAINED_MODELS["fast"].cache_directory)


class Build(CacheOperation):
    def run_operation(self, directory, send):
        os.environ["EDGEFSL_CACHE"] = str(directory / "cache")
        from edgefsl.engines.tensorrt.cache import CachedEngine

        engine = CachedEngine(read_model_directory(directory / "toy")[0], EngineLimits())
        send("ready")
        assert engine.get_plan() == engine.path.read_bytes()


OPERATIONS = {
    operation.__name__: operation()
    for operation in (Enroll, FirstEnroll, Delete, Import, Reembed, Migrate, Download, Build)
}


def run_operation_step(name, step, directory, hub, pipe, *arguments):
    """Run `step` in a child process. An EdgeFSLError is sent through `pipe`; any other error gives exit code 1."""
    from edgefsl import EdgeFSLError

    os.environ |= {"HF_ENDPOINT": hub, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    try:
        getattr(OPERATIONS[name], step)(directory, *(arguments or [pipe.send]))
    except EdgeFSLError as error:
        pipe.send(error)
