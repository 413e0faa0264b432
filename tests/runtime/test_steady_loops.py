"""Loop and Scan on `cpu`, whose later passes run in stacks where the body allows it."""

import numpy as np
import pytest

from gerund.errors import GerundError
from tests.runtime.support import floats, load, parse, run_onnxruntime

LOOP = """
g (float[l, n] rows, float[n] x, int64 limit, int64 stop, bool go)
    => (float[a] y, float[b] z, float[p, c] ys) {{
    y, z, ys = Loop({limit}, go, x, x) <body = b (int64 i, bool on, float[e] s, float[f] t)
        => (bool more, float[h] u, float[j] v, float[k] row)
        <int64[1] first = {{0}}, int64[1] one = {{1}}> {{ {body} }}>
}}
"""
STEP = "r = Gather(rows, i)  w = Add(s, r)  u = Tanh(w)"
ON = "more = Identity(on)"
# Each body, and whether it is steady.
BODIES = {
    "counted": (f"{ON}  {STEP}  v = Add(t, u)  row = Identity(u)", True),
    "conditional": (f"more = Less(i, stop)  {STEP}  v = Identity(t)  row = Identity(s)", True),
    "twin states": (f"{ON}  {STEP}  v = Identity(u)  row = Add(t, x)", True),
    "swapped states": (f"{ON}  {STEP}  v = Identity(s)  row = Identity(t)", False),
    "growing state": (f"{ON}  {STEP}  v = Concat<axis=0>(t, u)  row = Identity(u)", False),
    "sliced by the counter": (
        f"{ON}  low = Unsqueeze(i, first)  high = Add(low, one)  cut = Slice(rows, low, high)"
        "  r = Squeeze(cut, first)  u = Add(s, r)  v = Identity(t)  row = Identity(u)",
        False,
    ),
}
SCAN = """
g (float[n, l] rows, float[n] x) => (float[n] y, float[n, l] ys) {
    y, ys = Scan(x, rows) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        scan_input_directions = [1], body = b (float[n] s, float[n] r) => (float[n] u, float[n] v) {
            w = Add(s, r)  u = Tanh(w)  v = Add(u, x)
        }>
}
"""


def loop(name, limit="limit"):
    return LOOP.format(body=BODIES[name][0], limit=limit)


def request(limit, stop=1000):
    numbers = {"limit": np.array(limit), "stop": np.array(stop), "go": np.array(True)}
    return {"rows": floats(200, 5), "x": floats(5), **numbers}


def check(model, text, inputs):
    """Returns how often the run looked for a plan."""
    before = model.plan_cache()["hits"]
    result = model.run(inputs)
    for name, wanted in run_onnxruntime(parse(text), inputs).items():
        np.testing.assert_allclose(result.outputs[name], wanted, 1e-4, 1e-5, strict=True)
    assert not result.tripped
    return model.plan_cache()["hits"] - before


@pytest.mark.parametrize("name", BODIES)
def test_loops_give_what_onnxruntime_gives(name):
    with load(loop(name), "cpu") as model:
        for limit in (1, 2, 5, 33, 34):
            check(model, loop(name), request(limit))
        assert (check(model, loop(name), request(200)) < 10) == BODIES[name][1]


def test_a_loop_without_a_limit_ends_at_its_condition():
    text = loop("conditional", limit='""')
    with load(text, "cpu") as model:
        for stop in (0, 1, 31, 32, 33, 199):
            assert check(model, text, request(0, stop)) < 10


def test_a_scan_along_another_axis_and_backwards():
    with load(SCAN, "cpu") as model:
        for length in (1, 5, 300):
            assert check(model, SCAN, {"rows": floats(3, length), "x": floats(3)}) < 10


def test_a_late_pass_trips_the_guard_or_fails():
    with load(loop("counted"), "cpu") as model:
        inputs = request(100)
        inputs["rows"][70, 2] = np.inf
        assert model.run(inputs).tripped
        with pytest.raises(GerundError, match=r"Gather.* 200"):
            model.run(request(300))
        check(model, loop("counted"), request(100))


def test_a_checkpoint_ends_a_loop_that_never_would():
    text = LOOP.format(body=f"{ON}  u = Tanh(s)  v = Identity(t)  row = Identity(u)", limit='""')
    calls = iter(range(5))
    with load(text, "cpu") as model, pytest.raises(StopIteration):
        model.run(request(0), checkpoint=lambda: next(calls))
