"""Every example in the manual is extracted from the Markdown and run, page by page and in order.

A new example that names a new file needs it in conftest.py.
"""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from docs.manual import PAGES, find_code_blocks, find_commands
from live.helpers import TIMEOUT_SECONDS, EdgefslProcess, require_executable

SKIP_REASONS = {
    r"\bpip install|^source .*/activate|^git clone": "it installs; tests/install runs the README's first command",
    r"^(sudo|systemctl|journalctl) ": "it changes the system",
    r"install-jetson\.sh|^cmake |edgefsl-runner ": "tests/runtime and .ci/check-device run it",
    r"\bpytest\b|\.ci/|benchmarks/|tests/fixtures/": "it is itself a check, a benchmark or a fixture generator",
    r" \[--": "it is a synopsis",
}
# Substitutions for a machine with no camera and no GPU, and to keep training short.
SUBSTITUTIONS = {
    r"--camera \d+": "--source clip.mp4",
    r" --(resolution|fps|pixel-format) \S+": "",  # a file has no camera mode
    r"(rtsp|csi)://\S+": "clip.mp4",
    r"^edgefsl serve(?!.* --(source|config))": r"\g<0> --source clip.mp4",
    r"^edgefsl build.*": r"\g<0> --no-verify",
    r"^edgefsl bench.*": r"\g<0> --frames 20 --classes 3 --episodes 1",
    r"--nproc-per-node \d+": "--standalone --local-addr 127.0.0.1 --nproc-per-node 2",
    r"edgefsl train recipes/matchers/.*": r"\g<0> --set things=4 --set photos=8 --set shots=1 --set steps=1",
    r"edgefsl train recipes/detection/.*": (
        r"\g<0> --set size=96 --set domains=2 --set validation_domains=1 --set scenes.steps=2 --set episodes.steps=1"
    ),
    r"edgefsl train (?!recipes/(matchers|detection)/).*": (
        r"\g<0> --set episodes.steps=2 --set pretrain.steps=0 --set validation.episodes=2"
    ),
    r"(?<=curl )-N (?=http)": "-N --head -X GET ",  # a stream has no end
}
SLOW_PATTERN = r"edgefsl (train|evaluate|calibrate|export|bench|build|doctor)\b"
REQUIRED_MODULES = {r"edgefsl train|\.safetensors": "torch", r"edgefsl build": "tensorrt_rtx"}


def list_runnable_commands(page):
    lines = [line for line in find_commands(page) if not any(re.search(pattern, line) for pattern in SKIP_REASONS)]
    for pattern, replacement in {r"\.venv/bin/": "", **SUBSTITUTIONS}.items():
        lines = [re.sub(pattern, replacement, line) for line in lines]
    return lines


def create_test_case(page, lines):
    text = "\n".join(lines)
    marks = [pytest.mark.slow] if re.search(SLOW_PATTERN, text) else []
    marks += [
        pytest.mark.skip(f"needs {module}")
        for pattern, module in REQUIRED_MODULES.items()
        if re.search(pattern, text) and not importlib.util.find_spec(module)
    ]
    return pytest.param(lines, id=page.name, marks=marks)


def start_server(stack, *arguments):
    """Start a server on a free port, and return that port. `stack` stops it."""
    server = EdgefslProcess(*arguments, "--port", 0)
    stack.callback(server.stop, kill=True)
    server.events.wait_for_event("label")
    return re.search(r":(\d+)/", server.console_url)[1]


@pytest.mark.parametrize(
    "lines", [create_test_case(page, lines) for page in PAGES if (lines := list_runnable_commands(page))]
)
def test_the_commands_succeed(example_directory, cli, lines):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with ExitStack() as servers:
        port = None
        for line in lines:
            program, *arguments = shlex.split(line)
            if line.startswith("edgefsl serve"):
                servers.close()
                port = start_server(servers, *arguments)
            elif program == "edgefsl" and not re.search(r"[|&;<>$*]", line):  # in this process, which is faster
                result = cli(*arguments)
                assert result.exit_code == 0 or (arguments[0] == "doctor" and result.stdout), (line, result.stderr)
            else:
                if program == "curl":
                    port = port or start_server(servers, "serve", "--source", "clip.mp4")
                    line = line.replace(":8765", f":{port}").replace(
                        "curl", f"{require_executable('curl')} -f --noproxy '*'", 1
                    )
                shell = ["bash", "-eo", "pipefail", "-c", line]
                result = subprocess.run(
                    shell, env=environment, capture_output=True, text=True, timeout=10 * TIMEOUT_SECONDS
                )
                assert result.returncode == 0, (line, result.stderr)


@pytest.mark.parametrize(
    "examples", [create_test_case(page, code) for page in PAGES if (code := find_code_blocks(page, "python"))]
)
def test_the_python_examples_run_and_produce_a_result(example_directory, synthetic_frames, capsys, examples):
    namespace = {"frame": synthetic_frames["mug"][0], "shots": synthetic_frames["mug"][1:4]}
    if "Checkpoint" in "".join(examples):
        import torch

        images = torch.randint(256, (3, 84, 84, 3), dtype=torch.uint8)
        namespace |= {"support": images, "labels": torch.arange(3), "queries": images}
    for code in examples:
        exec(code, namespace)
    assert capsys.readouterr().out or namespace.keys() & {"match", "scores"}
