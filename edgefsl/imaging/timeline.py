"""From a file's presentation timestamps to strictly increasing frame times."""

_TIMESTAMP_PRECISION = 0.0011  # seconds; Matroska and FLV round to milliseconds
_MAX_TIMESTAMP = 1e9  # seconds; OpenCV returns 0 or a huge magnitude for a frame without a timestamp
_MIN_REGULAR_FRACTION = 0.8  # of the intervals, for a file to count as constant-rate
# Some files have their B-frames' timestamps in decoding order. These bound how far that moves a timestamp.
_MAX_REORDER_SECONDS, _MAX_REORDER_FRAMES = 0.5, 16


class Timeline:
    """Times are seconds from the first frame. A missing or restarted timestamp repeats the previous interval.

    While timestamps are out of order, frames are timed by their count and the frame rate.
    """

    def __init__(self, fps: float) -> None:
        self.time = 0.0
        self.gap_frame_count = 0  # frames that would fill the intervals longer than 1 / fps
        self._fps, self._interval = fps, 1 / fps
        self._origin: float | None = None  # the timestamp of time 0
        self._interval_count = self._regular_count = 0
        self._counted_time = 0.0  # advances by 1 / fps, and stays within _MAX_REORDER_SECONDS of the timestamps
        self._previous_timestamp, self._reordered_frames_left = 0.0, 0

    @property
    def is_constant_rate(self) -> bool:
        return self._regular_count >= _MIN_REGULAR_FRACTION * self._interval_count

    def advance_to(self, timestamp: float) -> None:
        """Set `time` to that of the next frame, whose presentation timestamp is `timestamp` seconds."""
        is_valid = 0 < timestamp < _MAX_TIMESTAMP
        if self._origin is None:
            self._origin = timestamp if is_valid else 0.0
            return
        if is_valid and self._advance_reordered(timestamp, timestamp - self._origin):
            return
        if is_valid and timestamp - self._origin > self.time:
            self._interval = timestamp - self._origin - self.time
            period_count = round(self._interval * self._fps)
            self._interval_count += 1
            self._regular_count += abs(self._interval * self._fps - 1) < 0.25
            self.gap_frame_count += max(0, period_count - 1)
        elif is_valid:  # the clock restarted, as in concatenated transport streams
            self._origin = timestamp - self.time - self._interval
        self._set_time(self.time + self._interval)

    def seek_to(self, timestamp: float) -> None:
        """Set `time` after a seek, without counting a gap."""
        self._set_time(timestamp - (self._origin or 0.0))
        self._counted_time = self.time

    def _advance_reordered(self, timestamp: float, stated_time: float) -> bool:
        """If the recent timestamps are out of order, set `time` from the frame count and return True."""
        is_out_of_order = 0 < self._previous_timestamp - timestamp < _MAX_REORDER_SECONDS
        self._reordered_frames_left = _MAX_REORDER_FRAMES if is_out_of_order else self._reordered_frames_left - 1
        self._previous_timestamp = timestamp
        self._counted_time += 1 / self._fps
        if abs(self._counted_time - stated_time) > _MAX_REORDER_SECONDS:  # a gap, a restart or a variable rate
            self._counted_time = max(stated_time, self.time + self._interval)
            return False
        if self._reordered_frames_left <= 0:
            return False
        self._interval = 1 / self._fps
        self._set_time(max(self._counted_time, self.time + self._interval / 4))  # `time` may have run ahead
        return True

    def _set_time(self, time: float) -> None:
        nominal_time = round(time * self._fps) / self._fps
        is_nominal = abs(time - nominal_time) < _TIMESTAMP_PRECISION and nominal_time > self.time
        self.time = nominal_time if is_nominal else time
