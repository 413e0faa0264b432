import threading

import numpy as np
import onnx
import pytest
import trio

import gerund
from gerund.compiler import compile_model
from gerund.format import write_gem
from gerund.runtime.model import LoadedModel
from tests.runtime.support import floats, parse

NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"


def counter(shape=(2,)):
    b = gerund.GraphBuilder()
    total = b.variable("total", np.zeros(shape, np.float32))
    before = b.snapshot(total)
    row = b.op("Unsqueeze", total, np.array([0]))
    b.assign(total, b.op("Add", total, b.input("x", np.float32, shape)))
    b.output("before", b.op("Neg", before))
    b.output("row", row)
    b.output("after", total)
    return b.build()


def test_takes_a_path_a_proto_or_a_gem(device, tmp_path):
    onnx.save(parse(NEGATE), tmp_path / "a model.onnx")
    write_gem(compile_model(parse(NEGATE)), tmp_path / "a.gem")
    with gerund.Session(device=device) as session:
        for key, model in enumerate(
            [parse(NEGATE), tmp_path / "a model.onnx", f"{tmp_path}/a.gem"]
        ):
            session.add_graph(key, model)
            np.testing.assert_array_equal(session.run_graph(key, {"x": floats(3)})["y"], -floats(3))


@pytest.mark.parametrize("optimisation", [0, 1])
def test_variables_last_and_are_shared_by_name(device, optimisation):
    with gerund.Session(device) as session:
        for key in (1, 2):
            session.add_graph(key, counter(), optimisation=optimisation)
        runs = [session.run_graph(key, {"x": np.float32([1, 10])}) for key in (1, 2, 1, 2, 2)]
        for count, outputs in enumerate(runs):
            assert outputs["before"].tolist() == [-count, -10 * count]
            assert outputs["row"].tolist() == [[count, 10 * count]]
            assert outputs["after"].tolist() == [count + 1, 10 * count + 10]
        session.remove_graph(1)
        assert session.variable("total").tolist() == [5, 50]


def test_a_variable_may_decide_a_shape(device):
    b = gerund.GraphBuilder()
    size = b.variable("size", np.array([1]))
    b.output("old", b.op("Expand", np.float32(1), size))
    b.assign(size, b.op("Add", size, np.array([2])))
    b.output("new", b.op("Expand", np.float32(1), size))
    with gerund.Session(device) as session:
        session.add_graph(1, b.build())
        runs = [session.run_graph(1, {}) for _ in range(2)]
    assert [(run["old"].size, run["new"].size) for run in runs] == [(1, 3), (3, 5)]


def test_graphs_must_agree_on_a_variable():
    with gerund.Session("emulator") as session:
        session.add_graph(1, counter((2,)))
        session.add_graph(2, counter((3,)))
        session.build_graph(1)
        with pytest.raises(gerund.GerundError, match=r"'total' is float32\[2\].*float32\[3\]"):
            session.build_graph(2)


def test_ids_are_checked():
    with gerund.Session("emulator") as session:
        session.add_graph(1, parse(NEGATE))
        with pytest.raises(gerund.GerundError) as caught:
            session.add_graph(1, parse(NEGATE))
        assert caught.value.code == "already_exists"
        session.remove_graph(1)
        for call in (session.build_graph, session.remove_graph, lambda i: session.run_graph(i, {})):
            with pytest.raises(gerund.GerundError, match="no graph 1") as caught:
                call(1)
            assert caught.value.code == "not_found"


def test_an_unknown_device_is_named():
    with pytest.raises(gerund.GerundError, match="unknown device 'tpu'"):
        gerund.Session("tpu")


async def test_removing_a_running_graph_waits_for_the_run(monkeypatch):
    started, may_finish, events = threading.Event(), threading.Event(), []
    real_run = LoadedModel.run

    def slow_run(self, *arguments, **options):
        started.set()
        may_finish.wait()
        result = real_run(self, *arguments, **options)
        events.append("ran")
        return result

    async def run():
        outputs = await session.run_graph_async(1, {"x": floats(3)})
        np.testing.assert_array_equal(outputs["y"], -floats(3))

    async def remove():
        await trio.to_thread.run_sync(session.remove_graph, 1)
        events.append("removed")

    monkeypatch.setattr(LoadedModel, "run", slow_run)
    with gerund.Session("emulator") as session:
        session.add_graph(1, parse(NEGATE))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            await trio.to_thread.run_sync(started.wait)
            nursery.start_soon(remove)
            await trio.sleep(0.05)
            may_finish.set()
    assert events == ["ran", "removed"]
