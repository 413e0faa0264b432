import math
import re
from pathlib import Path

import numpy as np
import pytest

from gerund_daemon.worker.reclaiming import Reclaimer
from tests.daemon.harness import wait_until
from tests.daemon.support import info_of
from tests.runtime.support import parse

MIB = 1 << 20
# Softmax stores its input and its result in the arena.
MODEL = """spread (float[N, 1024] x) => (float[N, 1024] y) {
    doubled = Add(x, x)  shares = Softmax(doubled)  y = Add(shares, x) }"""


def resident_bytes(pid, field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.parametrize("is_idle", [True, False])
def test_a_worker_gives_back_what_one_large_request_took(client, tmp_path, is_idle):
    path = tmp_path / "spread.onnx"
    path.write_bytes(parse(MODEL).SerializeToString())
    client.load(path, device="cpu", threads=1)
    pid = info_of(client, "spread").worker_pid

    def is_right(rows):
        y = client.infer("spread", {"x": np.ones((rows, 1024), np.float32)})["y"]
        return (y == 1 + 1 / 1024).all()

    assert is_right(1)
    before = resident_bytes(pid)
    # The second also has its output in shared memory.
    assert is_right(6000) and is_right(6000)
    assert resident_bytes(pid, "VmHWM") > before + 64 * MIB
    wait_until(lambda: (is_idle or is_right(1)) and resident_bytes(pid) < before + 8 * MIB)
    assert is_right(6000)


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
