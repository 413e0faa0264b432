"""What Gerund costs beside inference: start-up, memory and idle time."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.models import model_path, sample_inputs
from benchmarks.setting import Setting

SHAPES = 2000
IDLE_SECONDS = 5


def start_up(setting: Setting) -> Iterator[str]:
    gectl = [Path(sys.executable).with_name("gectl"), "list", "--socket", setting.daemon.socket]
    lists = []
    for _ in range(setting.rounds):
        started = time.perf_counter()
        subprocess.run(gectl, check=True, capture_output=True)
        lists.append(time.perf_counter() - started)
    yield f"`gectl list` answers in {statistics.median(lists):.2f} s."


def memory(setting: Setting) -> Iterator[str]:
    path = model_path("minilm")
    shapes = [(batch, length) for batch in range(1, 513) for length in range(1, 513)]
    # The largest comes first, so that the arena has its full size from the start.
    shapes = sorted(shapes, key=lambda shape: shape[0] * shape[1])[:SHAPES][::-1]
    with setting.daemon.client() as client:
        worker = client.load(path, name="model", threads=setting.threads).worker_pid
        resident = []
        for count, shape in enumerate(shapes, 1):
            client.infer("model", sample_inputs("minilm", *shape))
            if count % (SHAPES // 4) == 0:
                resident.append(f"{resident_bytes(worker) / 1e6:.0f}")
        arena = client.inspect("model")["runtime"]["arena_bytes"]
        yield (
            f"MiniLM's worker holds {', '.join(resident)} MB after each quarter of {SHAPES:,} "
            f"distinct shapes; its weights are {path.stat().st_size / 1e6:.0f} MB and its arena "
            f"{arena / 1e6:.0f} MB."
        )
        pids = (setting.daemon.pid, worker)
        before = sum(map(_cpu_seconds, pids))
        time.sleep(IDLE_SECONDS)
        used = (sum(map(_cpu_seconds, pids)) - before) / IDLE_SECONDS
        yield f"The idle daemon and its worker use {used:.1%} of a core."
        client.unload("model")


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def resident_bytes(pid: int) -> int:
    return int(_stat(pid)[21]) * os.sysconf("SC_PAGE_SIZE")


def _cpu_seconds(pid: int) -> float:
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")
