"""Shapes that depend on data, and control flow, against ONNX Runtime."""

import numpy as np
import pytest

from tests.runtime.support import floats, load, parse, run_onnxruntime


def ints(value):
    return np.array(value, np.int64)


CASES = {
    "nonzero": (
        """g (float[n] x) => (float[m] y) <float z = {0}, int64[1] flat = {-1}> {
          p = Greater(x, z)
          i = NonZero(p)
          j = Reshape(i, flat)
          k = Gather(x, j)
          y = Sqrt(k)
        }""",
        [{"x": floats(9)}, {"x": -np.abs(floats(9))}, {"x": np.abs(floats(9))}, {"x": floats(0)}],
    ),
    "reshape_fed_by_an_input": (
        """g (float[n] x, int64[2] s) => (float[a,b] y) { r = Reshape(x, s)  y = Softmax(r) }""",
        [{"x": floats(12), "s": ints(s)} for s in ([3, 4], [2, 6], [-1, 3])],
    ),
    "range_fed_by_a_result": (
        """g (int64[n] x) => (int64[m] y, int64[1] s) <int64 z = {0}, int64 one = {1}> {
          top = ReduceMax<keepdims=0>(x)
          r = Range(z, top, one)
          y = Mul(r, r)
          s = Shape(y)
        }""",
        [{"x": ints(x)} for x in ([1, 5], [7, 2], [0, -3])],
    ),
    "if_with_captures": (
        """g (bool c, float[n] x) => (float[m] y) {
          t = Tanh(x)
          y = If(c) <
            then_branch = a () => (float[m] p) { p = Concat<axis=0>(t, x) },
            else_branch = b () => (float[m] q) { q = Identity(x) }>
        }""",
        [{"c": np.array(c), "x": floats(4)} for c in (True, False)],
    ),
    "loop_that_grows_and_stops_early": (
        """g (int64 n, float[k] x) => (float[m] y, float[r] sums)
             <bool go = {1}, int64 cap = {20}> {
          y, sums = Loop(n, go, x) <body = b (int64 i, bool c, float[j] v)
                                             => (bool more, float[l] w, float s) {
            e = Sin(v)
            w = Concat<axis=0>(e, x)
            s = ReduceSum<keepdims=0>(w)
            size = Size(w)
            more = Less(size, cap)
          }>
        }""",
        [{"n": ints(n), "x": floats(3)} for n in (0, 1, 3, 50)],
    ),
    "scan_backwards_along_axis_one": (
        """g (float[2] h, float[2,t] x) => (float[2] last, float[2,t] y) {
          last, y = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1],
              scan_input_directions = [1], scan_output_axes = [1],
              body = b (float[2] s, float[2] e) => (float[2] n, float[2] o) {
            m = Mul(s, e)
            n = Tanh(m)
            o = Add(n, h)
          }>
        }""",
        [{"h": floats(2), "x": floats(2, t)} for t in (1, 5)],
    ),
    "outputs_that_no_task_writes": (
        """g (float[n] x) => (float[n] same, float[1,n] row, int64[1] s, float[2] c)
             <int64[1] zero = {0}> {
          same = Identity(x)
          row = Unsqueeze(x, zero)
          s = Shape(x)
          c = Constant<value = float[2] {1, 2}>()
        }""",
        [{"x": floats(3)}, {"x": floats(3)}],
    ),
    "scalars": (
        "g (float x) => (float y) { e = Exp(x)  y = Add(e, x) }",
        [{"x": np.array(0.5, np.float32)}],
    ),
}


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case, device, optimisation):
    text, requests = CASES[case]
    with load(text, device, optimisation) as model:
        for inputs in requests:
            wanted = run_onnxruntime(parse(text), inputs)
            for name, found in model.run(inputs).outputs.items():
                np.testing.assert_allclose(found, wanted[name], 1e-5, 1e-6, strict=True)
                # Results are the caller's: writing to one must reach no input, constant or plan.
                assert not any(np.shares_memory(found, array) for array in inputs.values())
                found[...] = 77


def test_a_plan_does_not_keep_the_callers_shape_array():
    text = """g (int64[2] s, float[1] x) => (float[a,b] y, int64[1,2] t) <int64[1] zero = {0}> {
      y = Expand(x, s)
      t = Unsqueeze(s, zero)
    }"""
    with load(text) as model:
        shape = ints([2, 3])
        model.run({"s": shape, "x": floats(1)})
        shape[:] = 9
        outputs = model.run({"s": ints([2, 3]), "x": floats(1)}).outputs
        assert outputs["y"].shape == (2, 3)
        assert outputs["t"].tolist() == [[2, 3]]
