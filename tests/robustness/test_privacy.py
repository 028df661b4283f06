import os
import shlex
import subprocess
import sys

from live.helpers import require_executable
from media import write_images


def trace_sockets(commands, directory):
    """Return the strace line of every internet socket that `commands` create, in any thread or child process."""
    script = " && ".join(shlex.join(map(str, command)) for command in commands)
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=socket", "-o", directory / "trace"]
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([*trace, "sh", "-c", script], check=True, capture_output=True, cwd=directory, env=environment)
    return [line for line in (directory / "trace").read_text().splitlines() if "AF_INET" in line]


def test_with_a_cached_model_no_command_opens_a_network_socket(
    edgefsl_command, fast_model, synthetic_clips, synthetic_frames, tmp_path
):
    require_executable("strace")
    assert trace_sockets([[sys.executable, "-c", "import socket; socket.socket()"]], tmp_path)
    image_paths = write_images(tmp_path / "board", synthetic_frames["board"][:3])
    commands = [
        ["enroll", "gear", "--source", synthetic_clips["gear"]],
        ["enroll", "board", *image_paths],
        ["recognize", *image_paths, "--save", "out"],
        ["run", "--source", synthetic_clips["gear"]],
        ["gallery", "check"],
        ["gallery", "export", "out.zip"],
        ["download"],
        ["export", "--gallery", "gallery.db", "--out", "frozen.onnx"],
    ]
    assert trace_sockets([edgefsl_command + command for command in commands], tmp_path) == []
