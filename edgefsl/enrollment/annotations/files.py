"""Finding the files that annotations refer to, whose paths were often written on another machine."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from edgefsl.enrollment.annotations.records import Split
from edgefsl.errors import InputError

SPLITS_BY_NAME: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def parse_split(name: str) -> Split | None:
    """Return the split that a name such as "Validation" or "train2017" stands for, if any."""
    return SPLITS_BY_NAME.get(name.lower().rstrip("0123456789"))


def find_split(names: Iterable[str]) -> Split | None:
    """Return the split of the first of `names` that stands for one."""
    return next(filter(None, map(parse_split, names)), None)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines()]


def find_reference(
    reference: str, directories: Sequence[Path], exists: Callable[[Path], bool] = os.path.isfile
) -> Path | None:
    """Return the path `reference` under the first of `directories` that has it, or else its longest tail that does.

    Backslashes count as separators. "valid/images" is never shortened to "images", which may hold another split.
    """
    path = Path(reference.replace("\\", "/"))
    min_part_count = 2 if path.name == "images" and parse_split(path.parent.name) else 1
    for start in range(max(1, len(path.parts) - min_part_count + 1)):
        for directory in directories:
            if exists(candidate := directory.joinpath(*path.parts[start:])):
                return candidate
    return None
