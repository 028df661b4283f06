"""Debouncing: from one match per frame to a label that changes only when the scene does."""

import math

from edgefsl.live.settings import DebounceSettings
from edgefsl.recognizer import Match

_MIN_FRAME_COUNT = 3  # for a label change, at any frame rate
_RECOVERY_FACTOR = 2  # a frame that supports the label cancels this many that do not
_EDGE_CROP_SUPPORT = 0.5  # fraction of a frame that a match on an edge crop supports, so that the label still expires
_OCCLUSION_TIMEOUT_FACTOR = 1.5  # multiplies `unknown_after` while an occlusion is possible
# A hand over an enrolled object divides its odds by tens; an unrelated object has odds lower by hundreds or more.
_MIN_OCCLUDED_ODDS_RATIO = 1 / 100


class LabelDebouncer:
    """The label of one zone.

    A class becomes the label once it has led for `name_after` seconds, always on a frame whose match has that label.
    The label becomes None after `unknown_after` seconds without support.
    """

    def __init__(self, settings: DebounceSettings) -> None:
        self._settings = settings
        self.label: str | None = None
        self.is_initialized = False
        self._previous_label: str | None = None
        self._lead_seconds: dict[str | None, float] = {}  # by candidate label
        self._unsupported_seconds = 0.0

    def add_match(self, match: Match, elapsed: float, is_moving: bool, is_edge_crop: bool = False) -> bool:
        """Add the match of a frame `elapsed` seconds after the previous one. Return whether the label changed."""
        name_after, unknown_after = self._settings.name_after, self._settings.unknown_after
        lead_step, unsupported_step = _clamp_time_step(elapsed, name_after), _clamp_time_step(elapsed, unknown_after)
        if self.label is not None and match.label == self.label:
            self._lead_seconds = {}
            if is_edge_crop:
                self._unsupported_seconds += (1 - _EDGE_CROP_SUPPORT) * unsupported_step
                return self._unsupported_seconds >= unknown_after * _OCCLUSION_TIMEOUT_FACTOR and self.set_label(None)
            self._unsupported_seconds = max(0.0, self._unsupported_seconds - _RECOVERY_FACTOR * unsupported_step)
            return False

        match_lead = self._lead_seconds.get(match.label, 0.0) + lead_step
        self._lead_seconds = {label: lead - lead_step for label, lead in self._lead_seconds.items() if lead > lead_step}
        if match.label is not None or not self.is_initialized:
            self._lead_seconds[match.label] = match_lead
            if match_lead >= name_after:
                return self.set_label(match.label)

        self._unsupported_seconds += unsupported_step
        timeout = unknown_after * (_OCCLUSION_TIMEOUT_FACTOR if self.may_be_occluded(match, is_moving) else 1)
        if match.label is not None:  # avoids a brief None before a class that is about to become the label
            timeout += name_after
        return self._unsupported_seconds >= timeout and self.set_label(None)

    def may_be_occluded(self, match: Match, is_moving: bool) -> bool:
        """Return whether `match` is consistent with a hand on an object of the current or the previous label."""
        return (
            self._settings.allow_for_hands
            and is_moving
            and self.label is not None
            and match.nearest in (self.label, self._previous_label)
            and exceeds_odds_ratio(match, _MIN_OCCLUDED_ODDS_RATIO)
        )

    def set_label(self, label: str | None) -> bool:
        """Set the label without debouncing. Return whether it changed; the first label counts as a change."""
        if self.is_initialized and label == self.label:
            return False
        self._previous_label, self.label, self.is_initialized = self.label, label, True
        self._lead_seconds, self._unsupported_seconds = {}, 0.0
        return True

    def clear_previous_label(self) -> None:
        """Forget the previous label, whose class may have been renamed or deleted."""
        self._previous_label = None


def compute_odds_ratio(match: Match) -> float:
    """Return the odds of the score over the odds of the threshold. Scores saturate near 0 and 1; odds do not."""
    denominator = match.threshold * (1 - match.score)
    return match.score * (1 - match.threshold) / denominator if denominator else math.inf


def exceeds_odds_ratio(match: Match, min_ratio: float) -> bool:
    return compute_odds_ratio(match) > min_ratio


def _clamp_time_step(elapsed: float, delay: float) -> float:
    """Limit one frame's contribution to `delay`, so that reaching it takes at least `_MIN_FRAME_COUNT` frames."""
    return min(elapsed, delay / (_MIN_FRAME_COUNT - 0.5))
