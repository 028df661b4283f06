"""The settings that mark a gallery as a copy of a published export, which only its follower may change."""

from collections.abc import Mapping

from edgefsl.errors import GalleryError

SOURCE_KEY = "follows"  # the export's path or URL, without credentials
UPDATE_TIME_KEY = "last_update"  # UTC; absent until the first update, before which shots may be local ones
FOLLOW_KEYS = SOURCE_KEY, UPDATE_TIME_KEY


def check_editable(settings: Mapping[str, object], followed_source: str | None = None) -> None:
    """Raise GalleryError unless a gallery with `settings` follows `followed_source`, which is None for a local edit."""
    source = settings.get(SOURCE_KEY)
    if source == followed_source:
        return
    if followed_source is None:
        raise GalleryError(
            f"this gallery follows {source}, whose next update would undo a local change, so nothing was changed. "
            "Make the change on the publisher. To stop following, run `edgefsl gallery unfollow` on this gallery, and "
            "remove --follow."
        )
    cause = f"another process made it follow {source}" if source else "`edgefsl gallery unfollow` was run"
    raise GalleryError(f"the gallery no longer follows {followed_source}: {cause}. To resume, restart with --follow.")
