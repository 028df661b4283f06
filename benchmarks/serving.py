"""Running `edgefsl serve` as a subprocess, for the other benchmarks."""

import re
import subprocess
import sys
from contextlib import contextmanager

import httpx


@contextmanager
def run_server_process(gallery_path, source, *options):
    """Start a server on a free port, and yield its process and an HTTP client for it."""
    command = [sys.executable, "-m", "edgefsl", "serve", "--port=0", f"--gallery={gallery_path}", f"--source={source}"]
    with subprocess.Popen(
        [*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            port = next(match for line in process.stderr if (match := re.search(r"Console: .*:(\d+)", line)))[1]
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
                yield process, client
        finally:
            process.terminate()
