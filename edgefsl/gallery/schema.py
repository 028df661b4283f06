"""The gallery's tables, and the migrations from earlier format versions."""

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"EFSL", "big")
LEGACY_SOURCE_ID = "*"  # the source of a zone from format 1, which recorded none

_CREATE_ZONES = """CREATE TABLE zones (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL,
    x INTEGER NOT NULL, y INTEGER NOT NULL, width INTEGER NOT NULL, height INTEGER NOT NULL,
    frame_width INTEGER NOT NULL, frame_height INTEGER NOT NULL,
    source TEXT NOT NULL, -- empty for a zone without a source
    UNIQUE (source, name))"""

# A cache, so it may be added to a format 1 file without a migration.
CREATE_OBJECT_CACHE = """CREATE TABLE IF NOT EXISTS object_cache (
    shot_id INTEGER PRIMARY KEY REFERENCES shots ON DELETE CASCADE, key TEXT NOT NULL, data BLOB NOT NULL)"""

_CREATE_SCENES = (
    """CREATE TABLE scenes (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        digest TEXT NOT NULL UNIQUE, is_complete INTEGER NOT NULL, jpeg BLOB NOT NULL)""",
    "CREATE INDEX shots_by_scene ON shots (scene_id) WHERE scene_id IS NOT NULL",
    # A deleted shot's object is still in its scene, where it must not count as background.
    """CREATE TRIGGER release_scene AFTER DELETE ON shots WHEN old.scene_id IS NOT NULL BEGIN
        DELETE FROM scenes WHERE id = old.scene_id AND NOT EXISTS (SELECT 1 FROM shots WHERE scene_id = old.scene_id);
        UPDATE scenes SET is_complete = 0 WHERE id = old.scene_id AND is_complete;
    END""",
)

CREATE_STATEMENTS = (
    "CREATE TABLE state (revision INTEGER NOT NULL)",
    "INSERT INTO state VALUES (0)",
    "CREATE TABLE settings (key TEXT PRIMARY KEY, value NOT NULL)",
    "CREATE TABLE classes (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE)",
    """CREATE TABLE shots (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        class_id INTEGER REFERENCES classes ON DELETE CASCADE, -- NULL for a background shot
        digest TEXT NOT NULL, origin TEXT NOT NULL, added TEXT NOT NULL, relabeled TEXT,
        scene_id INTEGER REFERENCES scenes, box_x REAL, box_y REAL, box_width REAL, box_height REAL)""",
    "CREATE INDEX shots_by_class ON shots (class_id)",
    "CREATE TABLE images (shot_id INTEGER PRIMARY KEY REFERENCES shots ON DELETE CASCADE, jpeg BLOB NOT NULL)",
    *_CREATE_SCENES,
    _CREATE_ZONES,
    # `object_cache`, `embeddings` and `fits` are caches, recomputed from the images when `key` does not match.
    CREATE_OBJECT_CACHE,
    """CREATE TABLE embeddings (
        shot_id INTEGER PRIMARY KEY REFERENCES shots ON DELETE CASCADE, key TEXT NOT NULL, vectors BLOB NOT NULL)""",
    "CREATE TABLE fits (key TEXT PRIMARY KEY, data BLOB NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

# MIGRATIONS[n] converts format n to format n + 1.
MIGRATIONS = {
    1: (
        "ALTER TABLE shots ADD COLUMN relabeled TEXT",
        "ALTER TABLE shots ADD COLUMN scene_id INTEGER REFERENCES scenes",
        *(f"ALTER TABLE shots ADD COLUMN box_{name} REAL" for name in ("x", "y", "width", "height")),
        *_CREATE_SCENES,
        CREATE_OBJECT_CACHE,
        "ALTER TABLE zones RENAME TO zones_v1",
        _CREATE_ZONES,
        f"INSERT INTO zones SELECT *, '{LEGACY_SOURCE_ID}' FROM zones_v1",
        "DROP TABLE zones_v1",
    ),
}
