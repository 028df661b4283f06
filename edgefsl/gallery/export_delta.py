"""Delta exports, which list every shot but omit the images that the receiver has from an earlier revision."""

from collections import Counter
from dataclasses import dataclass

from edgefsl.gallery.replacement_plan import get_shot_identity
from edgefsl.gallery.snapshot import GallerySnapshot

DELTA_ENCODING = "edgefsl-delta"  # its name in the HTTP headers A-IM and IM (RFC 3229)
OMITTED_PREFIX = "base/"  # in gallery.json, followed by the digest of an image that is not in the zip file


@dataclass(frozen=True)
class DeltaBase:
    model: str | None
    shot_counts: Counter[int]  # by the hash of a shot's identity, which takes far less memory

    @classmethod
    def create_from_snapshot(cls, snapshot: GallerySnapshot) -> "DeltaBase":
        return cls(snapshot.settings.get("model"), Counter(hash(get_shot_identity(shot)) for shot in snapshot.shots))

    def find_known_shots(self, snapshot: GallerySnapshot) -> set[int]:
        """Return the ids of the shots in `snapshot` that a gallery at this base has to neither add nor embed."""
        current = self.create_from_snapshot(snapshot)
        if current.model != self.model:
            return set()
        added_counts = current.shot_counts - self.shot_counts
        return {shot.id for shot in snapshot.shots if hash(get_shot_identity(shot)) not in added_counts}
