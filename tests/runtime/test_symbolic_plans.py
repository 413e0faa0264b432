"""One plan serves many shapes on `cpu`. ONNX Runtime says what the answers are."""

import random

import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.runtime.debug.watchlist import Watchlist
from gerund.wire.selection import Selection
from tests.runtime.support import DECODER, floats, load, onnxruntime_session, parse

# The data says how long the output is, as the durations do in a model of speech.
DURATIONS = """
g (int64[n] durations) => (float[m] y, int64[1] size) <float zero = {0}, float one = {1}> {
    total = ReduceSum<keepdims=0>(durations)
    limit = Cast<to=1>(total)
    frames = Range(zero, limit, one)
    y = Sqrt(frames)
    size = Shape(y)
}
"""
PREFIXES = """
g (float[n] x) => (float[n] sums, int64[n, 1] sizes) <bool go = {1}> {
    n = Size(x)
    sums, sizes = Loop(n, go) <body = b (int64 i, bool c) => (bool d, float sum, int64[1] size) {
        d = Identity(c)
        zero = Constant<value_ints=[0]>()
        end = Unsqueeze(i, zero)
        prefix = Slice(x, zero, end)
        sum = ReduceSum<keepdims=0>(prefix)
        size = Shape(prefix)
    }>
}
"""
# A size goes through floats, which a size program cannot compute.
ROOT = """
g (float[n] x) => (float[m] y) <int64[1] zero = {0}> {
    n = Shape(x)
    real = Cast<to=1>(n)
    root = Sqrt(real)
    end = Cast<to=7>(root)
    y = Slice(x, zero, end)
}
"""
# Which of the tensors is the largest depends on the sizes.
LOPSIDED = """
g (float[n, m] x) => (float[n, m] y) {
    turned = Transpose(x)
    rows = MatMul(x, turned)
    weights = Softmax(rows)
    mixed = MatMul(weights, x)
    columns = MatMul(turned, mixed)
    shares = Softmax(columns)
    y = MatMul(x, shares)
}
"""
FOLD = """
g (float[n] x) => (float[m, 4] y) <int64[2] s = {-1, 4}> {
    [fold] rows = Reshape(x, s)
    y = Neg(rows)
}
"""


def check(model, text, requests):
    peer = onnxruntime_session(parse(text))
    for inputs in requests:
        found = model.run(inputs).outputs.values()
        for ours, wanted in zip(found, peer.run(None, inputs), strict=True):
            np.testing.assert_allclose(ours, wanted, rtol=1e-4, atol=1e-4, strict=True)


def decoding(positions, new=1):
    return ({"x": floats(1, new, 16), "past": floats(1, p, 16)} for p in positions)


@pytest.mark.parametrize("optimisation", [0, 1])
def test_a_decoding_step_at_position_900_plans_nothing(optimisation):
    with load(DECODER, "cpu", optimisation) as model:
        check(model, DECODER, decoding(range(4)))
        made = model.plan_cache()["misses"]
        check(model, DECODER, decoding([4, 5, 17, 100, 899, 900, 901]))
        assert model.plan_cache()["misses"] == made
        assert {node["runs"] for node in model.describe()["kernels"]} <= {
            "native",
            "planned",
            "view",
        }
        check(model, DECODER, [*decoding([0, 7, 300], new=9), *decoding([2], new=70)])


def test_a_size_that_comes_from_data_needs_no_new_plan():
    with load(DURATIONS, "cpu") as model:
        check(model, DURATIONS, ({"durations": np.arange(n)} for n in range(3, 60)))
        assert model.plan_cache()["misses"] == 2
        check(model, DURATIONS, ({"durations": np.array([n])} for n in (1, 0, -3, 2)))


def test_the_passes_of_a_loop_share_their_plans():
    with load(PREFIXES, "cpu") as model:
        check(model, PREFIXES, [{"x": floats(5)}])
        made = model.plan_cache()["misses"]
        check(model, PREFIXES, [{"x": floats(200)}, {"x": floats(33)}])
        assert model.plan_cache()["misses"] == made


def test_what_cannot_be_traced_gets_a_plan_for_each_value():
    with load(ROOT, "cpu") as model:
        check(model, ROOT, ({"x": floats(n)} for n in (9, 30, 100, 9, 30, 100)))
        assert model.plan_cache() == {"plans": 3, "hits": 3, "misses": 3}


@pytest.mark.parametrize(
    "steps",
    [
        "r = Mod(n, four) m = Sub(n, r)",
        "r = Neg(n) s = Abs(r) t = Min(s, four) m = Max(t, zero)",
        "r = Concat<axis=0>(n, four) s = ReduceProd(r) m = Div(s, four)",
        "r = Less(n, four) m = Where(r, zero, n)",
        "r = Cast<to=1>(n) s = Mul(r, two) t = Floor(s) u = Cast<to=7>(t) m = Div(u, four)",
        "r = Cast<to=6>(n) s = Add(r, r) t = Cast<to=7>(s) m = Div(t, four)",
    ],
)
def test_arithmetic_on_sizes_is_left_to_the_size_program(steps):
    text = f"""g (float[a] x) => (float[b] y, int64[1] m)
    <int64[1] zero = {{0}}, int64[1] four = {{4}}, float two = {{2}}> {{
        n = Shape(x) {steps} y = Slice(x, zero, m)
    }}"""
    with load(text, "cpu", optimisation=0) as model:
        check(model, text, ({"x": floats(n)} for n in (9, 30, 101, 7)))
        assert model.plan_cache()["misses"] == 1
        check(model, text, ({"x": floats(n)} for n in (3, 2, 1, 0)))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel"])
@pytest.mark.parametrize("given", ["scales", ", sizes"])
def test_upsampling_by_powers_of_two_serves_every_size(mode, transform, given):
    text = f"""g (float[1, 3, h, w] x) => (float[1, 3, a, b] y)
    <float[4] scales = {{1, 1, 2, 4}}, int64[4] factors = {{1, 1, 2, 4}}> {{
        shape = Shape(x)
        sizes = Mul(shape, factors)
        y = Resize<mode="{mode}", coordinate_transformation_mode="{transform}">(x, , {given})
    }}"""
    with load(text, "cpu") as model:
        check(model, text, ({"x": floats(1, 3, h, w)} for h, w in [(5, 7), (2, 2), (33, 20)]))
        assert model.plan_cache()["misses"] == 1
        check(model, text, [{"x": floats(1, 3, 1, 1)}])


def test_the_arena_stays_near_that_of_a_plan_for_the_one_shape():
    rng = random.Random(0)
    with load(LOPSIDED, "cpu", optimisation=0) as model:
        for _ in range(25):
            shape = (rng.choice([3, 40, 300, 500]), rng.choice([3, 40, 300, 500]))
            check(model, LOPSIDED, [{"x": floats(*shape) / 16}])
            used, own = (model.describe_plan(s)["segments"][0] for s in (None, {"x": shape}))
            assert used["shapes"] == own["shapes"]
            assert used["arena_bytes"] <= max(1.25 * own["arena_bytes"], 2**18)


def test_a_shape_that_fails_a_guard_is_refused_in_the_rules_words():
    with load(FOLD, "cpu", memory_limit=4000) as model:
        check(model, FOLD, [{"x": floats(8)}])
        with pytest.raises(GerundError, match=r"fold.*cannot reshape \[10\] to \[-1, 4\]"):
            model.run({"x": floats(10)})
        with pytest.raises(GerundError, match="needs 4,016 bytes; the memory limit is 4,000"):
            model.run({"x": floats(1004)})
        assert model.describe_plan()["segments"][0]["shapes"] == {"x": [8]}
        check(model, FOLD, [{"x": floats(1000)}])
        assert model.plan_cache()["misses"] == 1


def test_taps_follow_the_sizes_too():
    with load(FOLD, "cpu") as model:
        watchlist = Watchlist(model)
        watchlist.add("key", Selection(data="tensor"))
        group, frames, sizes = watchlist.group(["key"]), [], (8, 400_000, 12, 70_000)
        for size in sizes:
            model.run({"x": floats(size)}, probe=watchlist.recorder(group, frames.append))
        y = model.runner.graph.outputs["y"]
        for size, frame in zip(sizes, frames, strict=True):
            np.testing.assert_array_equal(frame.arrays[y], -floats(size).reshape(-1, 4))
            assert frame.statistics[y].max == -floats(size).min()
        assert model.plan_cache()["misses"] == 1
