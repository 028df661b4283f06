"""The motion, matching and debouncing state of one zone."""

import math

import numpy as np

from edgefsl.imaging.geometry import Zone
from edgefsl.imaging.video_source import Frame
from edgefsl.live import motion
from edgefsl.live.debounce import LabelDebouncer
from edgefsl.live.settings import DebounceSettings
from edgefsl.recognizer import Match

_REFRESH_INTERVAL_SECONDS = 2.0  # between matches of a static zone, which may change too little for motion detection
_MOTION_HOLD_SECONDS = 0.5  # for which a zone counts as moving after its last change


class ZoneState:
    """The matching and debouncing state of `zone`, or of the whole frame if that is None."""

    def __init__(self, zone: Zone | None, settings: DebounceSettings) -> None:
        self.zone, self.name = zone, zone.name if zone else None
        self.debouncer = LabelDebouncer(settings)
        self.match: Match | None = None  # the latest, before debouncing
        self.is_occluded = False  # whether `match` is that of an edge crop
        self.thumbnail: np.ndarray | None = None  # of the image that gave `match`
        self.matched_at = self.moved_at = -math.inf  # frame times
        self.gallery_changed = False

    @property
    def is_stable(self) -> bool:
        agrees = self.match is not None and self.debouncer.is_initialized and self.match.label == self.debouncer.label
        return agrees and not self.gallery_changed

    def is_moving(self, frame: Frame) -> bool:
        return frame.time - self.moved_at < _MOTION_HOLD_SECONDS

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        zone = self.zone
        return image[zone.y : zone.y + zone.height, zone.x : zone.x + zone.width] if zone else image

    def needs_matching(self, frame: Frame) -> bool:
        """Update the motion state from `frame`. Only a stable, static zone reuses its match."""
        thumbnail = motion.make_thumbnail(self.crop_image(frame.image))
        if self.thumbnail is not None and motion.has_changed(thumbnail, self.thumbnail):
            self.moved_at = frame.time
        if self.is_stable and self.moved_at < frame.time < self.matched_at + _REFRESH_INTERVAL_SECONDS:
            return False
        self.thumbnail, self.matched_at = thumbnail, frame.time
        return True
