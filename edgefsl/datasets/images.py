"""A split's images, decoded once into a memory-mapped cache file."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

from edgefsl.errors import InputError
from edgefsl.filesystem import get_cache_directory, write_atomically
from edgefsl.imaging.decoding import read_image
from edgefsl.imaging.preprocessing import resize_to_square
from edgefsl.progress import ProgressTracker, track_silently

_DECODER_COUNT = 4


@dataclass(frozen=True)
class ImageClass:
    name: str
    image_paths: list[Path]
    quarter_turns: int = 0  # counterclockwise
    family: str = ""  # a group of similar classes, which are sampled into the same episodes


@dataclass(frozen=True)
class Split:
    """A list of classes. Their images are indexed in class order, as the rows of `load_images`."""

    title: str  # for error messages
    classes: list[ImageClass]

    @cached_property
    def counts(self) -> np.ndarray:
        """The image count of each class."""
        return np.array([len(image_class.image_paths) for image_class in self.classes], np.int64)

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row index of each class."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def labels(self) -> np.ndarray:
        """The class index of each row."""
        return np.repeat(np.arange(len(self.classes)), self.counts)

    @cached_property
    def families(self) -> np.ndarray:
        """The family index of each class."""
        return np.unique([image_class.family for image_class in self.classes], return_inverse=True)[1]

    @cached_property
    def names(self) -> set[str]:
        return {image_class.name for image_class in self.classes}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the classes and their file sizes, which is independent of the directory's location."""
        class_keys = [(image_class.name, image_class.quarter_turns) for image_class in self.classes]
        return _compute_digest((class_keys, [stat.st_size for stat in self._file_stats]))

    def sample_rows(self, class_index: int, row_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `row_count` random rows of one class. A row repeats only if the class has fewer."""
        return self.starts[class_index] + np.resize(rng.permutation(self.counts[class_index]), row_count)

    def select_rows(self, rows_per_class: int, seed: int) -> np.ndarray:
        """Return random rows (classes, rows_per_class)."""
        rng = np.random.default_rng(seed)
        return np.array([self.sample_rows(index, rows_per_class, rng) for index in range(len(self.classes))])

    def load_images(self, size: int, track: ProgressTracker = track_silently) -> np.ndarray:
        """Return all images as a read-only, memory-mapped BGR uint8 array of shape (N, size, size, 3)."""
        image_paths = [str(path.absolute()) for image_class in self.classes for path in image_class.image_paths]
        location_key = _compute_digest((os.path.commonpath(image_paths), sorted(self.names), size))
        content_key = _compute_digest((self.fingerprint, image_paths, [stat.st_mtime_ns for stat in self._file_stats]))
        cache_path = get_cache_directory() / "datasets" / f"{location_key}-{content_key}.npy"
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_path.with_name(f"{location_key}.lock")):
            try:
                return np.load(cache_path, mmap_mode="r")
            except (OSError, ValueError, EOFError):
                for stale_path in cache_path.parent.glob(f"{location_key}-*.npy"):
                    stale_path.unlink()
                self._write_cache(cache_path, size, track)
                return np.load(cache_path, mmap_mode="r")

    @cached_property
    def _file_stats(self) -> list[os.stat_result]:
        try:
            return [path.stat() for image_class in self.classes for path in image_class.image_paths]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}.") from None

    def _write_cache(self, cache_path: Path, size: int, track: ProgressTracker) -> None:
        def decode_image(path: Path) -> np.ndarray:
            return resize_to_square(read_image(path, 2 * size), size)

        header = {"descr": "|u1", "fortran_order": False, "shape": (len(self.labels), size, size, 3)}
        decoded_paths: list[Path] = []
        images: list[np.ndarray] = []
        with (
            write_atomically(cache_path) as temporary_path,
            temporary_path.open("wb") as file,
            ThreadPoolExecutor(_DECODER_COUNT) as pool,
        ):
            np.lib.format.write_array_header_1_0(file, header)
            for image_class in track(self.classes, "Decoding images"):
                if image_class.image_paths != decoded_paths:  # consecutive rotations of a class share one decode
                    decoded_paths = image_class.image_paths
                    images = list(pool.map(decode_image, decoded_paths))
                file.writelines(np.rot90(image, image_class.quarter_turns).tobytes() for image in images)


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
