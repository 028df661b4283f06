"""Writes to a small tmpfs that is full or read-only."""

import os
import re
import subprocess

import pytest
from live.helpers import require_executable
from media import write_images

from edgefsl import EdgeFSLError


@pytest.fixture
def disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80m", "none", directory], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


def remount_disk(disk, options):
    subprocess.run(["mount", "-o", f"remount,{options}", disk], check=True)


@pytest.mark.parametrize("disk_state", ["full", "nearly full", "read-only"])
def test_an_unwritable_disk_gives_a_clear_error_and_loses_nothing(crash_scenario, disk, disk_state):
    crash_scenario.copy_template(disk)
    usage = os.statvfs(disk)
    used_bytes = (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    free_bytes = (
        {"Download": 20_000_000, "Build": 4096}.get(crash_scenario.name, 60_000) if disk_state == "nearly full" else 0
    )
    remount_disk(disk, "ro" if disk_state == "read-only" else f"size={used_bytes + free_bytes}")
    child = crash_scenario.start_operation(disk)
    messages = [message for message in child.read_messages() if message != "ready"]
    assert child.process.exitcode == 0
    if crash_scenario.name == "Reembed":  # a failed cache write does not stop recognition
        assert messages == []
    else:
        error = messages.pop()
        assert isinstance(error, EdgeFSLError)
        assert re.search("Free some disk space|permissions|Read-only", str(error))
        assert "network" not in str(error)
    remount_disk(disk, "rw,size=80m")
    crash_scenario.verify_state(disk, messages)


def test_a_commit_is_synced_before_it_is_acknowledged(edgefsl_command, recognizer, synthetic_frames, tmp_path):
    require_executable("strace")
    image_paths, log = write_images(tmp_path / "gear", synthetic_frames["gear"][:3]), tmp_path / "trace"
    trace = ["strace", "-y", "-o", log, "-e", "trace=fsync,fdatasync,pwrite64,unlink,unlinkat,write"]
    subprocess.run([*trace, *edgefsl_command, "enroll", "gear", *image_paths], check=True, capture_output=True)
    steps = {
        "W": r"pwrite64\(\d+<.*gallery\.db>",
        "S": r"sync\(\d+<.*gallery\.db>",
        "U": r"unlink.*gallery\.db-journal",
        "D": rf"sync\(\d+<{re.escape(str(tmp_path))}>",
        "A": r"write\(1<.*shots added",
    }
    order = "".join(
        key for line in log.read_text().splitlines() for key, pattern in steps.items() if re.search(pattern, line)
    )
    assert order.endswith("WSUDA")  # write, sync, unlink the journal, sync the directory, acknowledge
