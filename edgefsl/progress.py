"""The callback through which long loops report progress."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

_Item = TypeVar("_Item")


class ProgressTracker(Protocol):
    def __call__(self, items: Sequence[_Item], title: str, /) -> Iterable[_Item]:
        """Yield `items` while displaying progress under `title`."""


def track_silently(items: Sequence[_Item], title: str) -> Iterable[_Item]:
    return items
