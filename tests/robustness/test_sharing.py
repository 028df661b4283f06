import json
import os
import subprocess
import sys
import time

import httpx
from media import read_frames, write_video
from mock_hub import run_mock_hub
from toy_model import write_toy_model

from edgefsl import Recognizer

ENROLL_SCRIPT = """
import sys, numpy as np
from edgefsl import Recognizer
rng = np.random.default_rng(int(sys.argv[1]))
with Recognizer.open() as recognizer:
    for iteration in range(20):
        recognizer.enroll("shared" if iteration % 2 else sys.argv[1], rng.integers(0, 256, (3, 99, 99, 3), np.uint8))
"""


def wait_for_labels(log, label, count):
    deadline = time.monotonic() + 120
    while sum(json.loads(line).get("label") == label for line in log.read_text().split("\n")[:-1]) < count:
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_four_processes_enroll_while_run_and_serve_read(edgefsl_command, synthetic_clips, tmp_path):
    frame = read_frames(synthetic_clips["gear"])[0]
    video, log = write_video(tmp_path / "still.avi", [frame] * 30), tmp_path / "events.jsonl"
    log.touch()
    with Recognizer.open(model=write_toy_model(tmp_path / "toy")) as recognizer:
        recognizer.enroll("gear", frame)
        source_options = ["--source", video, "--replay", "--log", log]
        commands = [["run", *source_options], ["serve", "--port", "0", *source_options]]
        readers = [
            subprocess.Popen(edgefsl_command + command, stderr=subprocess.PIPE, text=True) for command in commands
        ]
        try:
            address = next(line for line in readers[1].stderr if "Console:" in line).split()[-1]
            wait_for_labels(log, "gear", 2)
            writers = [subprocess.Popen([sys.executable, "-c", ENROLL_SCRIPT, str(index)]) for index in range(4)]
            while any(writer.poll() is None for writer in writers):
                assert httpx.get(f"{address.rstrip('/')}/api/classes", timeout=60, trust_env=False).is_success
                time.sleep(0.1)
            assert [writer.returncode for writer in writers] == [0] * 4
            assert recognizer.classes() == {"0": 30, "1": 30, "2": 30, "3": 30, "gear": 1, "shared": 120}
            recognizer.rename("gear", "cog")
            wait_for_labels(log, "cog", 2)
        finally:
            for reader in readers:
                reader.terminate()
            stderr_texts = [reader.communicate(timeout=60)[1] for reader in readers]
    assert [reader.returncode for reader in readers] == [0, 0]
    assert not any(word in text for text in stderr_texts for word in ("locked", "error", "warning"))


def test_two_first_runs_share_one_download(edgefsl_command, tmp_path):
    with run_mock_hub(seconds=4) as hub:
        caches = {"EDGEFSL_CACHE": str(tmp_path / "cache"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        runs = [
            subprocess.Popen([*edgefsl_command, "download"], env=os.environ | caches | {"HF_ENDPOINT": hub.url})
            for _ in "ab"
        ]
        assert [run.wait() for run in runs] == [0, 0]
    assert len(hub.downloads) == 1
