import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from gerund.drivers.contract import DriverOptions
from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.cpus import cgroup_quota, usable_cpus
from gerund.drivers.cpu.driver import CpuDriver
from gerund.drivers.cpu.kernel import CpuLaunch
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.program import CpuProgram
from gerund.drivers.cpu.resources import CpuResources
from gerund.errors import GerundError
from gerund.plan.tasks import Buffer, KernelTask
from tests.daemon.harness import wait_until

TILES = 37


class CountArguments(Arguments):
    counters: Memory
    round: Integer
    tiles: Integer


@dataclass(frozen=True)
class Count:
    """Adds one to its own counter, and checks that another's is at this round or the next."""

    def emit(self, k, a: CountArguments):
        counters, round_, tiles = a.counters.of(np.int64), a.round, a.tiles
        seen = (counters + (k.tile + tiles // 2) % tiles).atomic_load()
        remembered = k.thread_scratch(np.int64)
        forgot = (k.previous_tile >= 0) & (remembered[0] != k.previous_tile)
        with k.when((seen < round_) | (seen > round_ + 1) | forgot):
            k.fault(seen)
        remembered[0] = k.tile
        (counters + k.tile).atomic("add", 1)


def counting(resources, rounds):
    function = resources.context.compile(Count())
    phases = [
        function.phase(TILES, CountArguments(counters=Ref.output(), round=i, tiles=TILES))
        for i in range(rounds)
    ]
    buffer = Buffer("counters", np.dtype(np.int64), (TILES,), None, 0)
    launch = CpuLaunch(phases, thread_bytes=8)
    return CpuProgram(
        resources, [KernelTask("count", 0, None, (), (buffer,), None, launch, None)], None
    )


def count_on(threads):
    resources = CpuResources(Machine.host(), threads, DriverOptions(guard=False))
    try:
        program = counting(resources, 2000)
        for _ in range(10):
            counters = np.zeros(TILES, np.int64)
            program.launch([counters], 0)
            assert (counters == 2000).all()
            # Long enough for the workers to fall asleep.
            time.sleep(0.001)
    finally:
        resources.close()


@pytest.mark.parametrize("threads", [1, 2, 5, 40])
def test_each_tile_runs_once_and_phases_keep_their_order(threads):
    count_on(threads)


def test_pools_share_cores():
    with ThreadPoolExecutor() as executor:
        assert len(list(executor.map(count_on, [2, 3, 4]))) == 3


def workers():
    found = set()
    for task in Path("/proc/self/task").iterdir():
        # A thread is still listed for a moment after it has been joined.
        with suppress(FileNotFoundError, ProcessLookupError):
            if (task / "comm").read_text() == "gerund-cpu\n":
                found.add(task)
    return found


def test_idle_workers_sleep_and_end_with_a_forgotten_driver():
    before = workers()
    driver = CpuDriver(DriverOptions(threads=4))
    ours = workers() - before
    assert len(ours) == 3
    wait_until(lambda: all("(sleeping)" in (task / "status").read_text() for task in ours))
    del driver
    wait_until(lambda: not any(task.exists() for task in ours))


def test_a_process_exits_with_a_driver_open_and_so_does_its_fork():
    script = (
        "import os\n"
        "from gerund.drivers import open_driver\n"
        "from gerund.drivers.contract import DriverOptions\n"
        "driver = open_driver('cpu', DriverOptions(threads=3))\n"
        "if os.fork():\n"
        "    assert os.wait()[1] == 0\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_closed_device_refuses_to_launch():
    resources = CpuResources(Machine.host(), 2, DriverOptions(guard=False))
    program = counting(resources, 1)
    resources.close()
    with pytest.raises(GerundError, match="unloaded"):
        program.launch([np.zeros(TILES, np.int64)], 0)


def test_an_absurd_thread_count_is_refused():
    with pytest.raises(GerundError, match="between 1 and 1024, not 1000000"):
        CpuDriver(DriverOptions(threads=10**6))


V1 = "cpu,cpuacct/"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "20000 100000"}, 0.2),
        ("4:cpu,cpuacct:/docker/x", {V1 + "cpu.cfs_quota_us": 3, V1 + "cpu.cfs_period_us": 1}, 3),
        ("4:cpu,cpuacct:/", {V1 + "cpu.cfs_quota_us": -1, V1 + "cpu.cfs_period_us": 1}, math.inf),
        ("3:cpuset:/a:b\n0::/", {}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quota):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**contents, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_quota(tmp_path) == quota
    assert 1 <= usable_cpus(tmp_path) <= max(1, quota + 0.5)
