"""What the guard and subscribers cost, through a private daemon.

python -m benchmarks.debug_overhead [--pairs 30] [--models minilm resnet50]

Each figure is the median ratio of alternating pairs of blocks, with its quartiles.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.footprint import resident_bytes
from benchmarks.models import model_path, sample_inputs
from benchmarks.processor import processor
from gerund_client import Client
from tests.daemon.harness import Daemon
from tests.debug.networks import read_step

Block = Callable[[], float]

TIMED_REQUESTS = 3


def block(request: Callable[[], object], warm_up: int = 1) -> float:
    timings = []
    for _ in range(warm_up + TIMED_REQUESTS):
        started = time.perf_counter()
        request()
        timings.append(time.perf_counter() - started)
    return statistics.median(timings[warm_up:])


def overhead(first: Block, second: Block, pairs: int) -> str:
    """How much longer the second takes."""
    ratios = []
    for pair in range(pairs):
        seconds = {side: side() for side in ((first, second) if pair % 2 else (second, first))}
        ratios.append(seconds[second] / seconds[first] - 1)
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"


class Measurement:
    def __init__(self, daemon: Daemon, client: Client, model: str) -> None:
        self.daemon, self.client, self.inputs = daemon, client, sample_inputs(model)
        for name in ("watched", "twin", "unguarded"):
            client.load(model_path(model), name, guard=name != "unguarded")

    def infer(self, name: str = "watched") -> object:
        return self.client.infer(name, self.inputs)

    def plain(self, name: str) -> Block:
        return partial(block, partial(self.infer, name))

    def with_statistics(self) -> float:
        """Until the subscriber has read the step's last record."""
        with self.client.subscribe("watched") as stream:
            return block(lambda: (self.infer(), read_step(stream)))

    def with_stalled_subscriber(self) -> float:
        with self.client.subscribe("watched", data="tensor", queue_bytes=1 << 20):
            return block(self.infer, warm_up=2)

    def first_record(self) -> str:
        usual = block(self.infer)
        started = time.perf_counter()
        with self.client.subscribe("watched") as stream:
            self.infer()
            stream.get()
            waited = time.perf_counter() - started
        return f"one inference ({usual * 1e3:.1f} ms) + {(waited - usual) * 1e3:.1f} ms"

    def memory_under_a_stalled_subscriber(self) -> str:
        sizes = []
        with self.client.subscribe("watched", data="tensor"):
            for _ in range(3):
                for _ in range(30):
                    self.infer()
                sizes.append(f"{resident_bytes(self.daemon.pid) / 2**20:.1f}")
        return f"{', '.join(sizes)} MiB after 30, 60 and 90 requests"

    def figures(self, pairs: int) -> Iterator[tuple[str, str]]:
        against = partial(overhead, pairs=pairs)
        plain = self.plain
        yield "first record of a new worker", self.first_record()
        yield "control: two workers alike", against(plain("twin"), plain("watched"))
        yield "guard", against(plain("unguarded"), plain("watched"))
        yield "control: one worker twice", against(plain("watched"), plain("watched"))
        yield "statistics of every stored value", against(plain("watched"), self.with_statistics)
        yield "subscriber that never reads", against(plain("watched"), self.with_stalled_subscriber)
        yield "daemon's memory meanwhile", self.memory_under_a_stalled_subscriber()
        yield "after the last subscriber left", against(plain("twin"), plain("watched"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30)
    parser.add_argument("--models", nargs="+", default=["minilm", "resnet50"])
    arguments = parser.parse_args()
    print(processor())
    for model in arguments.models:
        with Daemon() as daemon, daemon.client() as client:
            for label, figure in Measurement(daemon, client, model).figures(arguments.pairs):
                print(f"{model:<10}{label:<35}{figure}", flush=True)


if __name__ == "__main__":
    main()
