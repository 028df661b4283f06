"""The hardware and package versions on which a benchmark ran."""

import os
import platform
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from edgefsl import doctor
from edgefsl.engines.tensorrt import libraries
from edgefsl.errors import ModelError

CPU_INFO_PATH, BOARD_MODEL_PATH = Path("/proc/cpuinfo"), Path("/proc/device-tree/model")
_PACKAGES = ("edgefsl", "numpy", "onnxruntime", "tensorrt", "tensorrt-rtx", "torch")
# Instruction set extensions that affect inference speed.
_CPU_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


@dataclass(frozen=True)
class Machine:
    system: str
    cpu: str  # the board's model if there is a device tree, else the processor's
    cpu_features: list[str]
    cores: int  # available to this process
    memory_gb: float
    gpu: str | None
    jetson: str | None
    power_mode: str | None
    versions: dict[str, str]

    def __str__(self) -> str:
        cores = f"{self.cores} {'core' if self.cores == 1 else 'cores'}"
        power = self.jetson and f"power mode {self.power_mode or 'unknown'}"
        return ", ".join(filter(None, (self.cpu, cores, f"{self.memory_gb:g} GB", self.gpu, self.jetson, power)))


def describe_machine() -> Machine:
    cpu_info, jetson, gpu_name = _read_text(CPU_INFO_PATH), doctor.read_jetson_release(), None
    with suppress(ModelError), closing(libraries.open_gpu()) as gpu:
        gpu_name = gpu.name
    model_match = re.search(r"^model name\s*: (.+)", cpu_info, re.MULTILINE)
    versions = {name: version for name in _PACKAGES if (version := doctor.get_package_version(name))}
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        cpu=_read_text(BOARD_MODEL_PATH).strip("\0\n") or (model_match[1] if model_match else platform.machine()),
        cpu_features=[feature for feature in _CPU_FEATURES if feature in cpu_info.split()],
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        memory_gb=round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9, 1),
        gpu=gpu_name,
        jetson=jetson,
        power_mode=doctor.read_power_mode() if jetson else None,
        versions={"python": platform.python_version(), **versions},
    )


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
