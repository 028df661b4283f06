"""Detection of the ONNX Runtime versions that abort the process on Linux aarch64 when a CPU core is offline.

The abort is a failed C++ assertion, at import or at session creation, so nothing here may import the library.
"""

import importlib.util
import platform
import re
import sys
from pathlib import Path

from edgefsl.errors import ModelError

CPU_DIRECTORY = Path("/sys/devices/system/cpu")
_FIRST_AFFECTED, _FIRST_FIXED = (1, 19), (1, 27)


def is_linux_aarch64() -> bool:
    return sys.platform == "linux" and platform.machine() == "aarch64"


def get_install_command() -> str:
    """Return the pip command that installs a version which pyproject.toml allows on this platform."""
    if not is_linux_aarch64():
        return "pip install --upgrade onnxruntime"
    specifier = ">=1.27" if sys.version_info >= (3, 11) else ">=1.18.1,<1.19"
    return f"pip install 'onnxruntime{specifier}'"


def find_affected_version() -> str | None:
    """Return the version that `import onnxruntime` would load, if it aborts on this platform with a core offline."""
    if not is_linux_aarch64() or not (spec := importlib.util.find_spec("onnxruntime")) or not spec.origin:
        return None
    # Several distributions, such as onnxruntime-gpu, provide this module, so their metadata cannot identify it.
    version = re.search(r'^__version__ = "((\d+)\.(\d+).*)"', Path(spec.origin).read_text("utf-8"), re.MULTILINE)
    return version[1] if version and _FIRST_AFFECTED <= (int(version[2]), int(version[3])) < _FIRST_FIXED else None


def check_onnxruntime_version() -> None:
    """Raise ModelError if using the installed ONNX Runtime would abort this process."""
    if not (version := find_affected_version()):
        return
    try:
        present, online = ((CPU_DIRECTORY / name).read_text().strip() for name in ("present", "online"))
    except OSError:  # a container may have no sysfs
        return
    if online != present:
        raise ModelError(
            f"onnxruntime {version} aborts on aarch64 when a CPU core is offline, and only cores {online} of "
            f"{present} are online. Run: {get_install_command()}"
        )
