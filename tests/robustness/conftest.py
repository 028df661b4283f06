import importlib.util
import multiprocessing
import shutil
import sys
from contextlib import suppress

import pytest
from mock_hub import run_mock_hub
from operations import OPERATIONS, run_operation_step


@pytest.fixture(scope="session")
def hub():
    with run_mock_hub() as server:
        yield server


class ChildProcess:
    """One step of an operation in its own process, forked from a server that has preloaded the slow imports."""

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["edgefsl.recognizer"])

    def __init__(self, name, step, directory, hub, *arguments):
        self.pipe, child_pipe = self.context.Pipe(duplex=False)
        self.process = self.context.Process(
            target=run_operation_step, args=(name, step, directory, hub, child_pipe, *arguments)
        )
        self.process.start()
        child_pipe.close()

    def read_messages(self):
        """Return every message that the process sends until it exits."""
        messages = []
        with suppress(EOFError):
            while True:
                messages.append(self.pipe.recv())
        self.process.join()
        return messages


class CrashScenario:
    def __init__(self, name, template, hub):
        self.name, self.template, self.hub = name, template, hub

    def start_operation(self, directory):
        return ChildProcess(self.name, "run_operation", directory, self.hub)

    def copy_template(self, directory):
        shutil.copytree(self.template, directory, dirs_exist_ok=True)
        return directory

    def verify_state(self, directory, acknowledged):
        child = ChildProcess(self.name, "verify_state", directory, self.hub, acknowledged)
        assert (child.read_messages(), child.process.exitcode) == ([], 0)


@pytest.fixture(scope="session", params=OPERATIONS)
def crash_scenario(request, tmp_path_factory, hub):
    if request.param == "Build" and not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("needs NVIDIA's builder: pip install tensorrt-rtx")
    template = tmp_path_factory.mktemp(request.param)
    OPERATIONS[request.param].prepare_files(template)
    return CrashScenario(request.param, template, hub.url)


@pytest.fixture
def edgefsl_command():
    """The prefix of a command line that runs edgefsl in a new process."""
    return [sys.executable, "-m", "edgefsl"]
