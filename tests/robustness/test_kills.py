import random
import shutil
import signal
import time

import pytest


@pytest.mark.parametrize("kill_count", [2, pytest.param(29, marks=pytest.mark.slow)])
def test_a_kill_at_any_moment_keeps_acknowledged_writes_and_leaves_no_partial_write(
    crash_scenario, tmp_path, kill_count
):
    child = crash_scenario.start_operation(crash_scenario.copy_template(tmp_path / "complete"))
    assert child.pipe.recv() == "ready"
    start = time.monotonic()
    acknowledged = child.read_messages()
    duration = time.monotonic() - start
    assert child.process.exitcode == 0
    crash_scenario.verify_state(tmp_path / "complete", acknowledged)

    rng, completed_kills = random.Random(crash_scenario.name), 0
    while completed_kills < kill_count:
        directory = crash_scenario.copy_template(tmp_path / "killed")
        child = crash_scenario.start_operation(directory)
        assert child.pipe.recv() == "ready"
        time.sleep(duration * (completed_kills + rng.random()) / kill_count)  # stratified over the operation's duration
        child.process.kill()
        crash_scenario.verify_state(directory, child.read_messages())
        assert child.process.exitcode in (0, -signal.SIGKILL)
        if child.process.exitcode:
            completed_kills += 1
        else:  # the operation had finished, so this kill does not count
            duration *= 0.9
        shutil.rmtree(directory)
