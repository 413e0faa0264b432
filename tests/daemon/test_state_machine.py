"""Random loads, swaps, unloads, crashes and requests, against a dict that says what should be."""

import os
import signal

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.daemon.harness import wait_until
from tests.daemon.support import fails, info_of, x_of

FUNCTIONS = {"double": lambda x: x + x, "square": lambda x: x * x}
names = st.sampled_from(["a", "b"])


class Models(RuleBasedStateMachine):
    """Carries on from the last example's state, because starting workers is the slow part."""

    def __init__(self, daemon, client, gem, loaded, stored, seen):
        super().__init__()
        self.daemon, self.client, self.gem = daemon, client, gem
        self.loaded, self.stored, self.seen = loaded, stored, seen

    @rule(name=names, graph=st.sampled_from(sorted(FUNCTIONS)))
    def load(self, name, graph):
        self.seen.add("swap" if name in self.loaded else "load")
        self.client.load(self.gem(graph), name=name, device="emulator")
        self.loaded.add(name)
        self.stored[name] = graph

    @rule(name=names, keep_stored=st.booleans())
    def unload(self, name, keep_stored):
        if name not in self.stored:
            with fails("not_found"):
                self.client.unload(name)
            return
        self.seen.add("unload")
        self.client.unload(name, keep_stored=keep_stored)
        self.loaded.discard(name)
        if not keep_stored:
            del self.stored[name]

    @rule(name=names)
    def revive(self, name):
        if name in self.loaded:
            worker = info_of(self.client, name).worker_pid
            os.kill(worker, signal.SIGKILL)
            wait_until(lambda: info_of(self.client, name).worker_pid != worker)
        elif name in self.stored:
            self.client.load_stored(name)
            self.loaded.add(name)

    @invariant()
    def each_name_answers_as_its_latest_model(self):
        for name in ("a", "b"):
            if name in self.loaded:
                assert self.client.infer(name, x_of(5))["y"] == [FUNCTIONS[self.stored[name]](5)]
            else:
                with fails("not_found"):
                    self.client.infer(name, x_of(5))
        states = {name: "ready" if name in self.loaded else "stored" for name in self.stored}
        assert {info.name: info.state for info in self.client.list()} == states

    @invariant()
    def no_file_is_left_over(self):
        files = self.daemon.state_dir / "files"
        wait_until(lambda: len(list(files.iterdir())) == len(self.stored))


def test_any_order_of_loads_swaps_unloads_and_requests(daemon, client, gem):
    loaded, stored, seen = set(), {}, set()
    run_state_machine_as_test(
        seed(3)(lambda: Models(daemon, client, gem, loaded, stored, seen)),
        settings=settings(
            max_examples=3,
            stateful_step_count=7,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert seen == {"load", "swap", "unload"}
