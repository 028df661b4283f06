"""Exponential backoff between retries."""

from collections.abc import Iterator

_INITIAL_DELAY_SECONDS = 0.25


def generate_backoff_delays(max_delay: float) -> Iterator[float]:
    """Yield delays in seconds, each twice the previous one, up to `max_delay`."""
    delay = min(_INITIAL_DELAY_SECONDS, max_delay)
    while True:
        yield delay
        delay = min(2 * delay, max_delay)
