"""The worker that waits for the next load."""

import os
import signal
from pathlib import Path

import numpy as np

from tests.daemon.harness import Daemon, wait_until
from tests.daemon.support import children, process_state


def test_a_load_takes_the_spare_unless_it_died_and_another_follows(gem):
    x = np.arange(3, dtype=np.float32)
    with Daemon(spare_worker=True) as daemon, daemon.client() as client:
        (first,) = wait_until(lambda: children(daemon.pid))
        assert client.load(gem("double"), name="a").worker_pid == first
        (second,) = wait_until(lambda: children(daemon.pid) - {first})
        os.kill(second, signal.SIGKILL)
        wait_until(lambda: process_state(second) is None)
        # A process can be reaped only once its last thread has gone.
        wait_until(lambda: len(list(Path(f"/proc/{second}/task").glob("*"))) <= 1)
        loaded = client.load(gem("double"), name="b")
        assert loaded.worker_pid not in (first, second) and loaded.last_error is None
        for name in "ab":
            np.testing.assert_array_equal(client.infer(name, {"x": x})["y"], 2 * x)
        (third,) = wait_until(lambda: children(daemon.pid) - {first, second, loaded.worker_pid})
    assert not Path(f"/proc/{third}").exists()


def test_the_setting_turns_it_off(gem):
    with Daemon(spare_worker=False) as daemon, daemon.client() as client:
        assert children(daemon.pid) == set()
        assert {client.load(gem("double")).worker_pid} == children(daemon.pid)
