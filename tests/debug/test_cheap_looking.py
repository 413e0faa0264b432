"""Native recomputation, and the budget that gives a subscriber fewer steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug import native, readout
from gerund.runtime.debug.watchlist import Watchlist
from gerund.runtime.loading import load_model
from gerund.wire.records import unpack_records
from gerund.wire.selection import Selection
from gerund_daemon.worker.debug import dump_steps, subscribers
from tests.debug.networks import every_value, image, transformer


class Prompt(ThreadPoolExecutor):
    def shutdown(self, wait):
        super().shutdown(wait=True)


@pytest.fixture(scope="module")
def model():
    with load_model(compile_model(transformer()), LoadOptions("cpu", threads=1)) as model:
        yield model


def test_native_kernels_take_over_from_numpy(model, monkeypatch):
    monkeypatch.setattr(native, "NUMPY_SECONDS", 0)
    monkeypatch.setattr(native, "ThreadPoolExecutor", Prompt)
    watchlist = Watchlist(model)
    watchlist.add(None, Selection(tensors=["scores", "chances", "k"], data="tensor", histogram=4))
    group = watchlist.group([None])
    for batch in (1, 2, 3):
        captures, inputs = [], image(batch)
        watched = model.run(inputs, probe=watchlist.recorder(group, captures.append))
        records = [record for record, _ in group.read_out(*captures)]
        wanted = every_value(transformer(), inputs)
        assert [r.tensor_name for r in records] == ["k", "scores", "chances"]
        for record in records:
            expected = wanted[record.tensor_name]
            np.testing.assert_allclose(record.array, expected, atol=1e-4)
            assert record.stats.max == pytest.approx(expected.max(), rel=1e-4)
            assert sum(record.stats.histogram) == expected.size
        assert records[-1].recomputed
        np.testing.assert_array_equal(watched.outputs["y"], model.run(inputs).outputs["y"])
        monkeypatch.setattr(readout, "evaluate", lambda *_, **__: pytest.fail("numpy ran"))
    watchlist.remove(None)


def test_a_dear_subscriber_gets_its_first_steps_and_then_its_share(model, monkeypatch):
    # Each run earns a second, of which half can be saved. A step costs each subscriber three.
    monkeypatch.setattr(subscribers, "earnings", lambda *_: 1.0)
    monkeypatch.setattr(dump_steps, "cost", lambda *_: 6.0)
    events = []
    worker = subscribers.Subscribers(Watchlist(model), lambda e, _: events.append(e["dump"]))
    for key in ("hasty", "lossless"):
        selection = Selection(tensors=["y"], lossless=key == "lossless").to_wire()
        fields = {"step": 0, "paused": False, "follows": False, "budgeted": True}
        worker.control("watch", {"key": key, "selection": selection, **fields})
    for _ in range(16):
        step = worker.next_step(image(), ["request"])
        model.run(image(), probe=step.recorder)
        worker.count(step)
        step.finish()

    def steps_with_tensors(key):
        return [
            event["steps"][key]
            for event in events
            for packed, _, _, keys in event["entries"]
            if key in keys and unpack_records([packed], None, {})[0].kind == "tensor"
        ]

    assert steps_with_tensors("lossless") == list(range(16))
    assert steps_with_tensors("hasty") == [0, 1, 2, 3, 8, 12]
    assert sum(event["lost"].get("hasty", 0) for event in events) == 10
    assert sum("hasty" in event.get("lost_steps", ()) for event in events) == 10
