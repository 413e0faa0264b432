"""Seeded loads, swaps, unloads, crashes and requests, against a dict that says what should be."""

import os
import signal
from random import Random

from tests.daemon.harness import wait_until
from tests.daemon.support import fails, info_of, x_of

FUNCTIONS = {"double": lambda x: x + x, "square": lambda x: x * x}
NAMES = ("a", "b")


class Models:
    """Each rule acts on a model's name, and says what it did."""

    def __init__(self, daemon, client, gem, random):
        self.daemon, self.client, self.gem, self.random = daemon, client, gem, random
        self.loaded, self.stored = set(), {}

    def load(self, name):
        done = "swap" if name in self.loaded else "load"
        self.stored[name] = self.random.choice(sorted(FUNCTIONS))
        self.client.load(self.gem(self.stored[name]), name=name, device="emulator")
        self.loaded.add(name)
        return done

    def unload(self, name):
        if name not in self.stored:
            with fails("not_found"):
                self.client.unload(name)
            return "nothing"
        keep_stored = self.random.random() < 0.5
        self.client.unload(name, keep_stored=keep_stored)
        self.loaded.discard(name)
        if not keep_stored:
            del self.stored[name]
        return "shelve" if keep_stored else "unload"

    def revive(self, name):
        if name in self.loaded:
            worker = info_of(self.client, name).worker_pid
            os.kill(worker, signal.SIGKILL)
            wait_until(lambda: info_of(self.client, name).worker_pid != worker)
            return "crash"
        if name not in self.stored:
            return "nothing"
        self.client.load_stored(name)
        self.loaded.add(name)
        return "load stored"

    def check(self):
        for name in NAMES:
            if name in self.loaded:
                assert self.client.infer(name, x_of(5))["y"] == [FUNCTIONS[self.stored[name]](5)]
            else:
                with fails("not_found"):
                    self.client.infer(name, x_of(5))
        states = {name: "ready" if name in self.loaded else "stored" for name in self.stored}
        assert {info.name: info.state for info in self.client.list()} == states
        files = self.daemon.state_dir / "files"
        wait_until(lambda: len(list(files.iterdir())) == len(self.stored))


def test_any_order_of_loads_swaps_unloads_and_requests(daemon, client, gem):
    random, seen = Random(10), set()
    models = Models(daemon, client, gem, random)
    for _ in range(16):
        rule = random.choice([models.load, models.unload, models.revive])
        seen.add(rule(random.choice(NAMES)))
        models.check()
    assert seen == {"load", "swap", "unload", "shelve", "crash", "load stored", "nothing"}
