from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gerund
from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.loading import load_model
from tests.devices.launching import devices
from tests.runtime.support import parse


def test_callers_of_one_model_take_turns():
    compiled = compile_model(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    requests = [np.full(3 + i % 4, i, np.float32) for i in range(60)]
    options = LoadOptions(devices("emulator", 3), cut="batch")
    with load_model(compiled, options) as model, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda x: model.run({"x": x}).outputs["y"], requests))
    assert [y.tolist() for y in answers] == [(-x).tolist() for x in requests]


def counter():
    b = gerund.GraphBuilder()
    total = b.variable("total", np.zeros(3, np.float32))
    b.output("y", b.assign(total, b.op("Add", total, b.op("Abs", b.input("x", np.float32, [3])))))
    return b.build()


def test_graphs_that_share_a_variable_run_in_one_order_on_all_ranks():
    ones = {"x": np.ones(3, np.float32)}
    with (
        gerund.Session(devices("emulator", 3), cut="batch") as session,
        ThreadPoolExecutor(2) as pool,
    ):
        for graph_id in (0, 1):
            session.add_graph(graph_id, counter())
        totals = pool.map(lambda i: session.run_graph(i % 2, ones)["y"].tolist(), range(60))
        assert sorted(totals) == [[count] * 3 for count in range(1, 61)]
