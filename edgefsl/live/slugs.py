"""Converting a user-defined name to one safe component of an MQTT topic or a file path."""

import hashlib
import re


def make_slug(name: str) -> str:
    """Return `name` if it is a valid slug, and otherwise its ASCII alphanumeric runs plus a hash against collisions."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        return name
    return "-".join([*re.findall(r"[A-Za-z0-9]+", name), compute_short_hash(name)])


def compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
