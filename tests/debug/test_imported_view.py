"""Dumps and diagnoses in this process, on graphs whose lowered form is far from their source."""

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.graph import GraphBuilder
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug.diagnosis import explain
from gerund.runtime.debug.statistics import measure, with_histogram
from gerund.runtime.debug.watchlist import Watchlist, dump_run
from gerund.runtime.model import LoadedModel
from gerund.wire.selection import Selection
from tests.debug.networks import logarithm, vector, with_weights
from tests.runtime.support import load


def dumped(model, inputs, **selection):
    records = dump_run(model, inputs, Selection(data="tensor", **selection))
    return {(r.tensor_name, *r.iteration): r.array.tolist() for r in records}


def blamed(model, inputs):
    return explain(model, inputs, model.run(inputs))


def test_loop_bodies_and_branches_are_dumped_each_time_they_run(device):
    text = """
    net (float[1] x, int64 turns) => (float[1] y) {
        doubled = Add(x, x)
        y = Loop(turns, , x) <body = body (int64 i, bool going, float[1] before)
                                       => (bool still, float[1] after) {
            still = Identity(going)
            first = Cast <to = 9> (i)
            after = If(first) <
                then_branch = later () => (float[1] sum) {
                    negated = Neg(before)
                    sum = Sub(doubled, negated)
                },
                else_branch = opening () => (float[1] product) { product = Mul(before, doubled) }>
        }>
    }"""
    with load(text, device) as model:
        inputs = vector(3) | {"turns": np.array(3)}
        assert dumped(model, inputs, tensors=["negated", "sum", "product", "y"]) == {
            ("product", 0): [18],
            ("negated", 1): [-18],
            ("sum", 1): [24],
            ("negated", 2): [-24],
            ("sum", 2): [30],
            ("y",): [30],
        }


def test_a_branch_that_was_inlined_keeps_its_names():
    text = """
    net (float[2] x) => (float[2] y) <bool always = {1}> {
        y = If(always) <
            then_branch = taken () => (float[2] rooted) { logged = Log(x)  rooted = Sqrt(logged) },
            else_branch = skipped () => (float[2] negated) { negated = Neg(x) }>
    }"""
    with load(text) as model:
        found = dumped(model, vector(1, 1), ops=["*"])
        assert found == {("logged",): [0, 0], ("rooted",): [0, 0], ("y",): [0, 0]}
        assert blamed(model, vector(1, 0)).op_name == "Log_logged"


def test_folded_dead_and_data_dependent_values_arrive_and_always_empty_ones_do_not(device):
    text = """
    net (float[n] x) => (int64[1, m] found, float[0] nothing)
    <float two = {2}, int64[1] zero = {0}, int64[1] far = {1000}> {
        four = Mul(two, two)
        dead = Mul(x, four)
        faulty = Gather(x, far)
        size = Shape(x)
        found = NonZero(x)
        nothing = ConstantOfShape(zero)
    }"""
    with load(text, device) as model:
        assert dumped(model, vector(0, 5), ops=["*"]) == {
            ("four",): 4,
            ("dead",): [0, 20],
            ("size",): [2],
            ("found",): [[1]],
        }
        assert dumped(model, vector(0, 0), tensors=["found"]) == {("found",): [[]]}


def test_a_variable_is_shown_as_each_operator_read_it(device):
    b = GraphBuilder()
    x, total = b.input("x", "float32", [1]), b.variable("total", [10.0], "float32")
    b.assign(total, b.op("Add", total, x, name="before"))
    b.output("y", b.op("Neg", total, name="after"))
    with LoadedModel(compile_model(b.build()), LoadOptions(device)) as model:
        selection = Selection(ops=["before", "after"], mode="input", data="tensor")
        records = dump_run(model, vector(1), selection)
        reads = [(r.op_name, r.array.item()) for r in records if r.tensor_name == "total"]
    assert reads == [("before", 10), ("after", 11)]


def test_a_bad_weight_is_named(device):
    weights = np.ones((4, 4), np.float32)
    weights[1, 2] = np.nan
    source = with_weights(
        "net (float[4] x) => (float[4] y) { product = MatMul(x, w)  y = Relu(product) }", w=weights
    )
    with LoadedModel(compile_model(source), LoadOptions(device)) as model:
        record = blamed(model, vector(1, 1, 1, 1))
    assert (record.op_name, record.cause) == ("MatMul_product", "constant")
    assert "1 NaN in 4 elements: it reads them from 'w'" in record.message


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_wholly_masked_row_that_the_model_cleans_is_no_alarm(device, optimisation, axis):
    text = f"""
    net (float[1, 2, 8, 8] q, float[1, 1, 8, 8] mask, float[1] x) => (float[1, 2, 8, 8] y)
    <float zero = {{0}}> {{
        k = Transpose <perm = [0, 1, 3, 2]> (q)
        scores = MatMul(q, k)
        masked = Add(scores, mask)
        chances = Softmax <axis = {axis}> (masked)
        empty = IsNaN(chances)
        cleaned = Where(empty, zero, chances)
        mixed = MatMul(cleaned, q)
        y = Div(mixed, x)
    }}"""
    mask = np.full((1, 1, 8, 8), -np.inf, np.float32)
    mask[..., 3:, 3:] = 0
    inputs = {"q": np.ones((1, 2, 8, 8), np.float32), "mask": mask}
    with load(text, device, optimisation) as model:
        assert not model.run(inputs | vector(1)).tripped
        assert blamed(model, inputs | vector(0)).op_name == "Div_y"
        inputs["q"] *= 1e20
        assert blamed(model, inputs | vector(1)).op_name == "MatMul_scores"


def test_a_trip_that_no_operator_explains_is_blamed_on_its_task():
    with LoadedModel(compile_model(logarithm())) as model:
        tripped = model.run(vector(-1))
        record = explain(model, vector(3), tripped)
    assert (record.op_name, record.cause) == (tripped.tripped[0], "kernel")


# On `cpu`, one plan serves a size of 1 and one all others.
@pytest.mark.parametrize(("device", "programs"), [("cpu", 2), ("emulator", 64)])
def test_instrumented_programs_go_when_their_watcher_does(device, programs):
    with LoadedModel(compile_model(logarithm()), LoadOptions(device)) as model:
        watchlist = Watchlist(model)
        watchlist.add("key", Selection())
        group = watchlist.group(["key"])
        for size in range(1, 100):
            model.run(vector(*[3] * size), probe=watchlist.recorder(group, lambda frame: None))
        plans = list(model.device.plans._plans)
        assert sum(len(ready.tapped) for ready in plans) == programs
        watchlist.remove("key")
        assert not any(ready.tapped for ready in plans)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int64", "uint8", "complex64"])
def test_statistics_of_each_type(dtype):
    array = np.array([[3, 4], [0, 0]], dtype).T
    stats = with_histogram(measure(array), array, 2)
    assert (stats.min, stats.max, stats.mean, stats.l2) == (0, 4, 1.75, 5)
    assert stats.histogram == [2, 2]


@pytest.mark.parametrize(
    ("kind", "values", "counts"),
    [
        ("float", [0, 1, 2, 3, 4, np.nan, np.inf] * 9001, [9001, 9001, 9001, 18002]),
        ("double", [-1e308, 1e308, 1], [1, 0, 1, 1]),
        ("float16", [7, 7, -np.inf], [2, 0, 0, 0]),
        ("float", [np.nan], [0, 0, 0, 0]),
        ("int64", [10, 10, 13, 50, 50], [3, 0, 0, 2]),
    ],
)
def test_a_histogram_of_a_stored_value_needs_no_copy(device, kind, values, counts):
    with load(f"net ({kind}[n] x) => ({kind}[n] y) {{ y = Max(x, x) }}", device) as model:
        watchlist, frames = Watchlist(model), []
        watchlist.add(None, Selection(tensors=["y"], histogram=4))
        group = watchlist.group([None])
        inputs = {"x": np.array(values, model.inputs[0].dtype)}
        model.run(inputs, probe=watchlist.recorder(group, frames.append))
        ((record, _),) = group.read_out(frames[0])
    assert (record.stats.histogram, frames[0].nbytes) == (counts, 0)
