"""Run the main job on an emulated AGX Orin with 8 of 12 cores online, and compare its results with this machine's.

Usage: emulated_orin.py CACHE_DIRECTORY PHOTO_DIRECTORY. `.ci/check-orin` installs the former's contents.
"""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

REPOSITORY = Path(__file__).resolve().parents[1]
CORE_COUNT, ONLINE_CORE_COUNT, CLUSTER_SIZE = 12, 8, 4
QEMU_CPU = "cortex-a76"  # as the Cortex-A78AE, which QEMU lacks: dot product instructions, no i8mm
CPU_FEATURES = "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"
ENROLLED_CLASSES, UNKNOWN_CLASSES = ("backpack", "clock", "teapot"), ("dog",)
MIN_COSINE_SIMILARITY, MAX_SCORE_DIFFERENCE = 0.9999, 0.01

# Arguments: the output file, then photos. Pillow resizes identically on both architectures.
EMBED_PROGRAM = """
import sys
import numpy as np
from PIL import Image
from edgefsl import Recognizer
with Recognizer.open("gallery.db") as recognizer:
    model = recognizer.model
    images = [np.asarray(Image.open(path).convert("RGB").resize((model.input_size,) * 2)) for path in sys.argv[2:]]
    np.save(sys.argv[1], model.embed_images([np.ascontiguousarray(image[..., ::-1]) for image in images]))
"""


@dataclass(frozen=True)
class Machine:
    python_command: list[str | Path]
    package_directories: list[Path]
    working_directory: Path

    def run_python(self, *arguments: str | Path, expected_status: int = 0) -> subprocess.CompletedProcess[str]:
        self.working_directory.mkdir(exist_ok=True)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [REPOSITORY, *self.package_directories])),
            "EDGEFSL_CACHE": str(self.working_directory / "cache"),  # each machine quantises the model itself
        }
        command = [*self.python_command, *arguments]
        process = subprocess.run(
            command, cwd=self.working_directory, env=environment, capture_output=True, text=True, timeout=900
        )
        assert process.returncode == expected_status, (
            f"expected status {expected_status} from {command}, got {process.returncode}\n"
            f"{process.stdout}{process.stderr}"
        )
        return process

    def run_cli(self, *arguments: str | Path, expected_status: int = 0) -> list[dict]:
        process = self.run_python("-m", "edgefsl", *arguments, "--json", expected_status=expected_status)
        return [json.loads(line) for line in process.stdout.splitlines()]

    def run_doctor(self) -> dict[str, dict]:
        """The status is 1 on any emulated board, which has no GPU."""
        return {line["check"]: line for line in self.run_cli("doctor", "--engine", "onnxruntime", expected_status=1)}


def write_board_root(root: Path) -> None:
    """Write the files that QEMU substitutes for the host's. Linux 5.15 has no `cluster_cpus_list`."""
    cpu_files = {
        "kernel_max": 255,
        "possible": f"0-{CORE_COUNT - 1}",
        "present": f"0-{CORE_COUNT - 1}",
        "online": f"0-{ONLINE_CORE_COUNT - 1}",
        "offline": f"{ONLINE_CORE_COUNT}-{CORE_COUNT - 1}",
    }
    cpu_files |= {f"cpu{index}/online": int(index < ONLINE_CORE_COUNT) for index in range(CORE_COUNT)}
    for index in range(ONLINE_CORE_COUNT):
        cluster, core = divmod(index, CLUSTER_SIZE)
        siblings = f"{index - core}-{index - core + CLUSTER_SIZE - 1}"
        cpu_files |= {
            f"cpu{index}/cpufreq/cpuinfo_max_freq": 2201600,
            f"cpu{index}/cpufreq/cpuinfo_min_freq": 115200,
            f"cpu{index}/topology/physical_package_id": cluster,
            f"cpu{index}/topology/core_id": core,
            f"cpu{index}/topology/core_siblings_list": siblings,
            f"cpu{index}/topology/package_cpus_list": siblings,
            f"cpu{index}/topology/core_cpus_list": index,
            f"cpu{index}/topology/thread_siblings_list": index,
        }
    files = {f"sys/devices/system/cpu/{name}": value for name, value in cpu_files.items()}
    files["etc/nv_tegra_release"] = "# R36 (release), REVISION: 4.3"
    files["proc/cpuinfo"] = "\n".join(
        f"processor\t: {index}\nFeatures\t: {CPU_FEATURES}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
        "CPU variant\t: 0x0\nCPU part\t: 0xd42\nCPU revision\t: 1\n"
        for index in range(ONLINE_CORE_COUNT)
    )
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")


def run_main_job(machine: Machine, image_directory: Path) -> tuple[list[dict], np.ndarray]:
    """Enroll and recognize images. Return the matches, and the test embeddings (N, D) at unit length."""
    for name in ENROLLED_CLASSES:
        shutil.copytree(image_directory / "teach" / name, machine.working_directory / "classes" / name)
    machine.run_cli("enroll", "--folder", "classes", "--gallery", "gallery.db")
    class_names = ENROLLED_CLASSES + UNKNOWN_CLASSES
    image_paths = [path for name in class_names for path in sorted((image_directory / "test" / name).glob("*.jpg"))]
    matches = machine.run_cli("recognize", *image_paths, "--gallery", "gallery.db")
    for path, match in zip(image_paths, matches, strict=True):
        if path.parent.name in ENROLLED_CLASSES:
            assert match["nearest"] == path.parent.name, match
        else:
            assert match["label"] is None, match
    assert sum(match["label"] is not None for match in matches) > len(matches) / 2, matches
    machine.run_python("-c", EMBED_PROGRAM, "embeddings.npy", *image_paths)
    embeddings = np.load(machine.working_directory / "embeddings.npy").astype(np.float64)
    return matches, embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def check_aborting_version(board: Machine, image_directory: Path) -> None:
    """The board must reproduce the abort, or the other checks say nothing about it."""
    assert "Assertion" in board.run_python("-c", "import onnxruntime", expected_status=-signal.SIGABRT).stderr
    finding = board.run_doctor()["onnxruntime"]
    assert finding["status"] == "problem" and "1.23.2" in finding["fix"] and "<1.19" in finding["fix"], finding
    image_paths = image_directory / "teach" / ENROLLED_CLASSES[0]
    error = board.run_python(
        "-m", "edgefsl", "enroll", "x", image_paths, "--gallery", "gallery.db", expected_status=1
    ).stderr
    assert "offline" in error and "Traceback" not in error, error
    print(f"onnxruntime 1.23.2: import aborts, enroll fails, and doctor says: {finding['fix']}", flush=True)


def check_resolved_version(board: Machine, image_directory: Path, reference: tuple[list[dict], np.ndarray]) -> None:
    findings = board.run_doctor()
    problems = {name for name, finding in findings.items() if finding["status"] == "problem"}
    assert problems == {"tensorrt", "gpu", "opencv"}, findings  # no GPU, and an OpenCV wheel without GStreamer
    assert findings["onnxruntime"]["status"] == "ok" and "int8" in findings["self-test"]["found"], findings
    (matches, embeddings), (expected_matches, expected_embeddings) = run_main_job(board, image_directory), reference
    similarity = (embeddings * expected_embeddings).sum(axis=1).min()
    pairs = list(zip(matches, expected_matches, strict=True))
    score_difference = max(abs(match["score"] - expected["score"]) for match, expected in pairs)
    print(
        f"{findings['system']['found']}, onnxruntime {findings['onnxruntime']['found']}: {len(pairs)} photos, "
        f"minimum cosine similarity {similarity:.6f}, maximum score difference {score_difference:.4f}",
        flush=True,
    )
    assert all(match["label"] == expected["label"] for match, expected in pairs), pairs
    assert similarity >= MIN_COSINE_SIMILARITY and score_difference <= MAX_SCORE_DIFFERENCE


def main() -> None:
    cache_directory, image_directory = (Path(argument).resolve() for argument in sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(2) as executor:
        directory = Path(temporary_directory)
        write_board_root(directory / "root")

        def create_board(name: str, python_version: str, *override_directories: Path) -> Machine:
            prefix = cache_directory / python_version
            command = ["qemu-aarch64", "-cpu", QEMU_CPU, "-L", directory / "root", prefix / "python/bin/python", "-s"]
            return Machine(command, [*override_directories, prefix / "packages"], directory / name)

        # First, so that the weights are in the Hugging Face cache before the boards need them.
        # The host has the boards' OpenCV 4, since OpenCV 5 interpolates the enrollment augmentations differently.
        host = Machine([os.environ["EDGEFSL_OLDEST_PYTHON"]], [], directory / "host")
        reference = run_main_job(host, image_directory)
        futures = [
            executor.submit(check_resolved_version, create_board(version, version), image_directory, reference)
            for version in ("3.10", "3.12")
        ]
        aborting_board = create_board("aborting", "3.10", cache_directory / "aborting")
        futures.append(executor.submit(check_aborting_version, aborting_board, image_directory))
        for future in futures:
            future.result()


if __name__ == "__main__":
    main()
