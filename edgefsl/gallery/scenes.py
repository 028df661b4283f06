"""The `scenes` table: the images that several shots were cropped from."""

from collections.abc import Iterable

from edgefsl.gallery.database import Transaction
from edgefsl.gallery.shots import NewScene, Scene


def read_scenes(transaction: Transaction) -> dict[int, Scene]:
    """Return every scene by its id."""
    if transaction.format_version < 2:
        return {}
    rows = transaction.execute_query("SELECT id, digest, is_complete FROM scenes")
    return {scene_id: Scene(scene_id, digest, bool(is_complete)) for scene_id, digest, is_complete in rows}


def read_scene_image(transaction: Transaction, scene_id: int) -> bytes | None:
    if transaction.format_version < 2:
        return None
    return transaction.query_value("SELECT jpeg FROM scenes WHERE id = ?", scene_id)


def set_completeness(transaction: Transaction, scenes: Iterable[Scene]) -> None:
    """Copy `is_complete` from each of `scenes` to the stored scene with its digest."""
    sql = "UPDATE scenes SET is_complete = ? WHERE digest = ? AND is_complete != ?"
    for scene in scenes:
        transaction.execute_query(sql, scene.is_complete, scene.digest, scene.is_complete)


def ensure_scene(transaction: Transaction, scene: NewScene) -> int:
    """Return the id of `scene`, storing it unless its image is stored already.

    The caller adds a shot for each of its boxes. A complete scene therefore completes a stored one, and more boxes
    leave a complete one complete.
    """
    scene_id = transaction.query_value("SELECT id FROM scenes WHERE digest = ?", scene.digest)
    if scene_id is None:
        transaction.execute_query(
            "INSERT INTO scenes VALUES (NULL, ?, ?, ?)", scene.digest, scene.is_complete, scene.jpeg
        )
        return transaction.query_value("SELECT last_insert_rowid()")
    if scene.is_complete:
        transaction.execute_query("UPDATE scenes SET is_complete = 1 WHERE id = ? AND NOT is_complete", scene_id)
    return scene_id
