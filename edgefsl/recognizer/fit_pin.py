"""Keeping the previous classifier and detector in service while one thread changes the gallery and refits them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

_Fit = TypeVar("_Fit")


class FitPin:
    """Wraps getters that refit when the gallery has changed. One thread at a time may use `pin_fits`."""

    def __init__(self) -> None:
        self._last_fits: dict[Callable[[], Any], Any] = {}  # by getter
        self._updating_thread_id: int | None = None

    def get_fit(self, getter: Callable[[], _Fit]) -> _Fit:
        """Return `getter()`, or its previous result while another thread is in `pin_fits`."""
        if self._updating_thread_id == threading.get_ident():
            return getter()
        if self._updating_thread_id is None or getter not in self._last_fits:
            self._last_fits[getter] = getter()
        return self._last_fits[getter]

    @contextmanager
    def pin_fits(self) -> Iterator[None]:
        """Give other threads the previous fits until the block has ended and this thread has refitted all in use."""
        self._updating_thread_id = threading.get_ident()
        try:
            yield
            self._last_fits.update({getter: getter() for getter in list(self._last_fits)})
        finally:
            self._updating_thread_id = None
