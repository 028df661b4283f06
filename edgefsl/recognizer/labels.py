"""Labels and scores as text. A class must not be mistaken for no label, nor a score for its threshold."""

import math

UNKNOWN_TEXT = "unknown"
_RESERVED_NAMES = frozenset({UNKNOWN_TEXT, "none", "null", "unavailable"})


def format_label(label: str | None) -> str:
    """Return `unknown` for None, and otherwise the class name, in double quotes if it could be read as no label.

    A reserved name that already has quotes gains another pair, so distinct labels always give distinct text.
    """
    if label is None:
        return UNKNOWN_TEXT
    return f'"{label}"' if label.strip('"').casefold() in _RESERVED_NAMES else label


def format_score(score: float, threshold: float) -> str:
    """Return `score` with two decimals or, for a `threshold` above 0.99, to two digits of its tolerance."""
    return f"{score:.{_count_decimals(threshold, 2) if threshold > 0.99 else 2}f}"


def round_score(score: float) -> float:
    """Round a score or a threshold to four decimals, or to three significant digits of 1 - `score` if that is finer."""
    return round(score, max(4, _count_decimals(score, 3)))


def _count_decimals(score: float, digit_count: int) -> int:
    """Return the decimal count at which 1 - `score` has `digit_count` significant digits."""
    return digit_count - 1 + math.ceil(-math.log10(max(1 - score, 1e-15)) - 1e-3)
