"""Writing an MP4 file that keeps its frames' timestamps, reports write errors and stays playable after a crash.

cv2.VideoWriter does none of these, so it only encodes: it writes to a pipe, and the packets are muxed here.
"""

import os
import struct
import tempfile
import threading
from collections import deque
from pathlib import Path

import cv2
import numpy as np

from edgefsl.errors import EdgeFSLError
from edgefsl.file_output import append_record, translate_write_errors
from edgefsl.imaging.fragmented_mp4 import TICKS_PER_SECOND, serialize_fragment, serialize_header
from edgefsl.imaging.preprocessing import resize_image

_MIN_SIDE, _MAX_SIDE = 16, 8190  # pixels: one macroblock, and the largest even value of MPEG-4's 13-bit field
_CHUNK_HEADER = struct.Struct("<4sI")  # RIFF: identifier and payload size


class VideoWriter:
    """Writes a new file at `path`, one fragment per frame. After an error, the frames written so far still play.

    Frames are resized to `size` (width, height), made even and clamped to the codec's range. `fps` is the nominal
    frame rate, which gives the duration of the last frame.
    """

    def __init__(self, path: Path, size: tuple[int, int], fps: float) -> None:
        self._path, self._last_frame_ticks = path, max(1, round(TICKS_PER_SECOND / fps))
        scale = min(1.0, _MAX_SIDE / max(size))
        width, height = (max(_MIN_SIDE, round(side * scale) // 2 * 2) for side in size)
        self._size = width, height
        self._start_time: float | None = None
        self._pending_ticks: deque[int] = deque()  # start of each frame that is not yet in the file
        self._written_count = 0
        self._has_failed = False
        with translate_write_errors(path):
            self._encoder = _Encoder(self._size, fps)
            try:
                self._file = path.open("xb", buffering=0)
            except OSError:
                self._encoder.close()
                raise

    def write_frame(self, image: np.ndarray, time: float) -> None:
        """Append the BGR `image`. `time` is its timestamp in seconds, from any origin."""
        if self._start_time is None:
            self._start_time = time
        min_tick = self._pending_ticks[-1] + 1 if self._pending_ticks else 0
        self._pending_ticks.append(max(min_tick, round((time - self._start_time) * TICKS_PER_SECOND)))
        self._encoder.encode_frame(resize_image(image, *self._size))
        self._write_fragments()

    def close(self) -> None:
        """Write the remaining frames, unless a write has failed. A file without any frame is deleted."""
        if self._file.closed:
            return
        with translate_write_errors(self._path), self._file:
            self._encoder.close()
            try:
                if self._pending_ticks and not self._has_failed:
                    self._pending_ticks.append(self._pending_ticks[-1] + self._last_frame_ticks)
                    self._write_fragments()
                    if lost_count := len(self._pending_ticks) - 1:
                        raise EdgeFSLError(f"cannot write {self._path}: OpenCV did not encode {lost_count} frames.")
                    os.fsync(self._file)  # a network file system may report a failed write only now
            finally:
                if not self._written_count:
                    self._path.unlink()

    def _write_fragments(self) -> None:
        """Write each encoded frame whose duration is known, which it is once the next frame has a timestamp."""
        while self._encoder.packets and len(self._pending_ticks) > 1:
            packet, start_tick, end_tick = self._encoder.packets[0], self._pending_ticks[0], self._pending_ticks[1]
            header = b"" if self._written_count else serialize_header(self._size, packet)
            fragment = serialize_fragment(self._written_count + 1, packet, start_tick, end_tick)
            with translate_write_errors(self._path):
                try:
                    append_record(self._file, header + fragment)
                except OSError:
                    self._has_failed = True
                    raise
            self._encoder.packets.popleft()
            self._pending_ticks.popleft()
            self._written_count += 1


class _Encoder:
    """Encodes frames as MPEG-4 Part 2. A thread appends one packet per frame to `packets`, in order."""

    def __init__(self, size: tuple[int, int], fps: float) -> None:
        self.packets: deque[bytes] = deque()
        with tempfile.TemporaryDirectory() as directory:
            pipe_path = str(Path(directory, "packets.avi"))  # OpenCV selects the container by the suffix
            os.mkfifo(pipe_path)
            descriptor = os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)  # a blocking open would wait for the writer
            codec = cv2.VideoWriter.fourcc(*"FMP4")
            self._writer = cv2.VideoWriter(pipe_path, cv2.CAP_FFMPEG, codec, max(1, round(fps)), size)
        if not self._writer.isOpened():
            os.close(descriptor)
            raise EdgeFSLError("this OpenCV cannot encode MPEG-4 video. Install a build that includes FFmpeg.")
        os.set_blocking(descriptor, True)
        self._thread = threading.Thread(target=self._read_packets, args=(descriptor,), name="encoder", daemon=True)
        self._thread.start()

    def encode_frame(self, image: np.ndarray) -> None:
        self._writer.write(image)

    def close(self) -> None:
        """Flush the encoder, after which `packets` is complete."""
        self._writer.release()
        self._thread.join()

    def _read_packets(self, descriptor: int) -> None:
        """Extract the video chunks from the AVI stream on `descriptor`, until its writer closes it."""
        with open(descriptor, "rb") as pipe:
            while header := pipe.read(_CHUNK_HEADER.size):
                identifier, byte_count = _CHUNK_HEADER.unpack(header)
                if identifier in (b"RIFF", b"LIST"):  # a type follows, then the nested chunks
                    pipe.read(4)
                    continue
                payload = pipe.read(byte_count + byte_count % 2)[:byte_count]
                if identifier == b"00dc" and payload:
                    self.packets.append(payload)
