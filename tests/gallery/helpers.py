import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from edgefsl.gallery.shots import NewShot, encode_shot

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/v1"


def make_shot(name, seed=0, origin="a.jpg", added=None):
    image = np.random.default_rng(seed).integers(0, 256, (99, 99, 3), np.uint8)
    return NewShot(name, encode_shot(image), origin, added=added)


def count_shots(gallery):
    """Return the shot count by class name, with a non-empty background under None."""
    snapshot = gallery.read_snapshot()
    return {name: len(shots) for name in (*snapshot.classes, None) if (shots := snapshot.get_shots(name))}


def run_sql(path, sql, *parameters):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA secure_delete = OFF")
        return connection.execute(sql, parameters).fetchall()


def copy_format_1_gallery(directory):
    """Return the path of a copy of a format 1 gallery, whose one zone is right=48,0,48,48 in a 96x48 frame."""
    return Path(shutil.copy(FORMAT_1_DIRECTORY / "gallery.db", directory / "format1.db"))


def make_read_only(path):
    """Make SQLite open `path` read-only, for root too, by raising the write version in its header."""
    data = bytearray(path.read_bytes())
    data[18] = 3
    path.write_bytes(data)


@contextmanager
def hold_lock(path, *statements):
    """Hold the locks of `statements` on another connection."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        cursors = [connection.execute(statement) for statement in statements]
        yield
        for cursor in cursors:
            cursor.close()
