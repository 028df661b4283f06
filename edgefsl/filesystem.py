"""System and default paths, and atomic file replacement."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

TEGRA_RELEASE = Path("/etc/nv_tegra_release")  # exists only on a Jetson
CACHE_ADVICE = "Free some disk space, or set EDGEFSL_CACHE to a writable directory."
_TEMPORARY_PREFIX = ".edgefsl-partial-"


def get_cache_directory() -> Path:
    """Return the directory for reproducible files, such as downloaded models and decoded data sets."""
    return Path(os.environ.get("EDGEFSL_CACHE") or platformdirs.user_cache_dir("edgefsl"))


def get_default_gallery_path() -> Path:
    return Path(os.environ.get("EDGEFSL_GALLERY") or platformdirs.user_data_path("edgefsl") / "gallery.db")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`. If the block succeeds, sync it and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    with _open_descriptor(path.parent) as directory_descriptor:
        # Active writers hold a shared lock on the directory, so under an exclusive lock every temporary file is stale.
        with suppress(OSError):
            fcntl.flock(directory_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for stale_path in path.parent.glob(f"{_TEMPORARY_PREFIX}*"):
                stale_path.unlink()
        with suppress(OSError):  # on a file system without locks, no writer deletes stale files either
            fcntl.flock(directory_descriptor, fcntl.LOCK_SH)
        try:
            yield temporary_path
            with _open_descriptor(temporary_path) as file_descriptor:
                os.fsync(file_descriptor)
            temporary_path.replace(path)
            os.fsync(directory_descriptor)
        except OSError as error:
            if error.errno and error.filename in (None, temporary_path, str(temporary_path)):  # report the destination
                raise OSError(error.errno, error.strerror, str(path)) from error
            raise
        finally:
            with suppress(OSError):
                temporary_path.unlink()


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
