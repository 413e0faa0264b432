import math

import numpy as np
import pytest

from benchmarks.footprint import resident_bytes
from gerund_daemon.worker.reclaiming import Reclaimer
from tests.daemon.harness import wait_until
from tests.daemon.support import peak_bytes
from tests.runtime.support import parse

MIB = 1 << 20
# Softmax stores its input and its result in the arena.
MODEL = """spread (float[N, 1024] x) => (float[N, 1024] y) {
    doubled = Add(x, x)  shares = Softmax(doubled)  y = Add(shares, x) }"""


def test_a_worker_gives_back_what_one_large_request_took_whether_idle_or_busy(client, tmp_path):
    path = tmp_path / "spread.onnx"
    path.write_bytes(parse(MODEL).SerializeToString())
    pids = {name: client.load(path, name, threads=1).worker_pid for name in ("idle", "busy")}

    def is_right(name, rows):
        y = client.infer(name, {"x": np.ones((rows, 1024), np.float32)})["y"]
        return (y == 1 + 1 / 1024).all()

    before = {}
    for name, pid in pids.items():
        assert is_right(name, 1)
        before[pid] = resident_bytes(pid)
        # The second also has its output in shared memory.
        assert is_right(name, 6000) and is_right(name, 6000)
        assert peak_bytes(pid) > before[pid] + 64 * MIB

    def have_shrunk():
        assert is_right("busy", 1)
        return all(resident_bytes(pid) < size + 8 * MIB for pid, size in before.items())

    wait_until(have_shrunk)
    assert is_right("idle", 6000) and is_right("busy", 6000)


def reviews(needs):
    """The periods after which memory was given back, given the most that each needed."""
    given = []
    reclaimer = Reclaimer(lambda: given.append(period))
    for period, nbytes in enumerate(needs):
        reclaimer.note(nbytes * MIB, 10 * period)
        if reclaimer.deadline < math.inf:
            reclaimer.review(10 * period + 9)
    return given


@pytest.mark.parametrize(
    ("needs", "periods"),
    [
        ([400, 400, 250, 400, 201], []),
        ([10, 0, 0], []),
        ([400, 0, 0, 0], [1]),
        ([30, 400, 30, 30, 30, 0], [2, 5]),
    ],
)
def test_memory_stays_while_traffic_needs_about_as_much(needs, periods):
    assert reviews(needs) == periods
