"""Holding the shots of one enrollment in bounded memory, until they are stored in one transaction."""

import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from edgefsl.errors import GalleryError
from edgefsl.gallery.shots import NewShot

_MAX_MEMORY_BYTES = 32 << 20


class ShotSpool:
    """Shots in order of arrival. Above _MAX_MEMORY_BYTES they move to a private, unlinked file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.counts: Counter[str | None] = Counter()  # shots by class name
        self._directory = directory
        self._offsets: list[int] = []
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES, dir=str(directory))  # noqa: SIM115

    def __enter__(self) -> "ShotSpool":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # closing repeats a write that failed
            self._file.close()

    def __len__(self) -> int:
        return self.counts.total()

    def __iter__(self) -> Iterator[NewShot]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield from pickle.load(self._file)

    def add_shots(self, shots: Sequence[NewShot]) -> None:
        """Append `shots`. A scene that they share is written once."""
        try:
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(shots, self._file)
            self._file.flush()
        except OSError as error:
            raise GalleryError(
                f"cannot write a temporary file in {self._directory}: {error.strerror}. Nothing was enrolled."
            ) from None
        self.counts.update(shot.name for shot in shots)
