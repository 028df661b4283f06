"""Bounded, in-memory state that outlives a request, and the ids for it."""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


def generate_ids() -> Iterator[int]:
    """Return ascending ids from a random start, so that an id from before a restart names nothing after it."""
    return itertools.count(1 + secrets.randbelow(1 << 30))


class ExpiringStore(Generic[_Key, _Value]):
    """Holds up to `max_count` values, each for `lifetime` seconds. Use it on the event loop only."""

    def __init__(self, max_count: int, lifetime: float, on_change: Callable[[], None] = lambda: None) -> None:
        self._max_count, self._lifetime, self._on_change = max_count, lifetime, on_change
        self._entries: dict[_Key, tuple[_Value, asyncio.TimerHandle]] = {}  # oldest first

    def get_value(self, key: _Key) -> _Value | None:
        return self._entries[key][0] if key in self._entries else None

    def list_values(self) -> list[_Value]:
        """Return the values, newest first."""
        return [value for value, _ in reversed(self._entries.values())]

    def put_value(self, key: _Key, value: _Value) -> None:
        """Store `value`, or renew its lifetime. A full store evicts its oldest value."""
        self.remove_value(key)
        if len(self._entries) == self._max_count:
            self.remove_value(next(iter(self._entries)))
        self._entries[key] = value, asyncio.get_running_loop().call_later(self._lifetime, self.remove_value, key)
        self._on_change()

    def remove_value(self, key: _Key) -> None:
        if key in self._entries:
            self._entries.pop(key)[1].cancel()
            self._on_change()
