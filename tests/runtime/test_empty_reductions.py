"""A reduction over nothing has a defined result, which is no overflow."""

import numpy as np
import pytest

from tests.runtime.support import load, parse, run_onnxruntime

NOTHING = np.empty((2, 0), np.float32)
# As a detector takes the best of the scores that pass a threshold.
BEST = """g (float[n] x, float[1] z) => (y, other) <float zero = {0}> {
    passes = Greater(x, zero)  kept = Compress(x, passes)  best = ReduceMax(kept)
    [grow] grown = Exp(z)  other = Neg(grown)
    [scale] scaled = Mul(best, best)  where = NonZero(scaled)  y = Gather(scaled, where) }"""


@pytest.mark.parametrize("kind", ["Max", "Min", "Mean", "LogSum", "LogSumExp"])
def test_it_gives_what_onnxruntime_gives_and_does_not_trip(kind, device):
    text = f"g (float[n, m] x) => (y) {{ r = Reduce{kind}<axes = [1]>(x)  y = Neg(r) }}"
    with load(text, device) as model:
        model.run({"x": np.ones((2, 3), np.float32)})
        result = model.run({"x": NOTHING})
    assert not result.tripped
    expected = run_onnxruntime(parse(text), {"x": NOTHING})["y"]
    np.testing.assert_array_equal(result.outputs["y"], expected, strict=True)


@pytest.mark.parametrize(
    ("x", "z", "tripped"), [([-1], [0], []), ([-1], [100], ["grow"]), ([3e38], [0], ["scale"])]
)
def test_real_overflows_still_trip(x, z, tripped, device):
    with load(BEST, device, optimisation=0) as model:
        assert model.run({"x": np.float32(x), "z": np.float32(z)}).tripped[:1] == tripped


def test_it_is_followed_out_of_and_into_subgraphs(device):
    text = """g (float[n, m] x, bool c) => (y) {
        low = If(c) <then_branch = a () => (p) { p = ReduceMin(x) },
                     else_branch = b () => (q) { q = ReduceSum(x) }>
        twice = Add(low, low)
        y = If(c) <then_branch = d () => (r) { r = Neg(twice) },
                   else_branch = e () => (s) { s = Abs(twice) }> }"""
    with load(text, device) as model:
        result = model.run({"x": NOTHING, "c": np.array(True)})
    assert (result.outputs["y"].item(), result.tripped) == (-np.inf, [])
