"""Which infinities the guard lets pass, and that it stays awake beside them."""

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug.diagnosis import explain
from gerund.runtime.model import LoadedModel
from tests.debug.networks import with_weights

CONSTANTS = {
    "low": np.float32(-np.inf),
    "high": np.float32(np.inf),
    "zero": np.float32(0),
    "one": np.array([1]),
    "pads": np.array([0, 0, 1, 0, 0, 1]),
    "weights": np.float32([1, -np.inf, 3, 4]),
}
RULED_OUT = "no = Equal(x, zero)  kept = Where(no, {}, x)"


@pytest.fixture(params=[0, 1], ids=["O0", "O1"])
def blame(request, device):
    """The operator that is blamed for each row of inputs, or None."""

    def blame(body, *rows, **scalars):
        declared = "".join(f", float {name}" for name in scalars)
        text = f"net (float[1, 1, 4] x{declared}) => (float[?, ?, ?] y) {{ {body} }}"
        source = with_weights(text, **{name: np.asarray(a) for name, a in CONSTANTS.items()})
        names = []
        compiled = compile_model(source, optimisation=request.param)
        with LoadedModel(compiled, LoadOptions(device)) as model:
            for row in rows:
                inputs = {n: np.array(v, np.float32) for n, v in {"x": [[row]], **scalars}.items()}
                result = model.run(inputs)
                names.append(explain(model, inputs, result).op_name if result.tripped else None)
        return names

    return blame


@pytest.mark.parametrize(
    "body",
    [
        "padded = Pad(x, pads, low)  y = MaxPool <kernel_shape = [3]> (padded)",
        RULED_OUT.format("low") + " y = ReduceMax <axes = [-1]> (kept)",
        RULED_OUT.format("high") + " y = ReduceMin <axes = [-1]> (kept)",
        RULED_OUT.format("low") + " y, places = TopK(kept, one)",
        RULED_OUT.format("low") + " logs = LogSoftmax(kept)  y = Add(logs, x)",
        RULED_OUT.format("low")
        + " top = ReduceMax <axes = [-1]> (kept)  shifted = Sub(kept, top)  y = Exp(shifted)",
        "y = Clip(x, low, high)",
    ],
    ids=["Pad", "ReduceMax", "ReduceMin", "TopK", "LogSoftmax", "Exp", "Clip"],
)
def test_a_filler_is_no_alarm_but_a_bad_input_beside_it_is(blame, body):
    rows = ([1, 0, 2, last] for last in (3, np.nan, np.inf, -np.inf))
    assert blame(body, *rows) == [None, "x", "x", "x"]


def test_the_guard_goes_on_before_and_after_a_filler(blame):
    body = """
        squared = Mul(x, x)  no = Equal(x, zero)  filler = Where(no, high, zero)
        kept = Add(squared, filler)  least = ReduceMin <axes = [-1]> (kept)
        logged = Log(least)  y = Sqrt(logged)"""
    rows = [2, 0, 2, 2], [2, 0, 2, 1e30], [2, 0, 2, 0.5]
    assert blame(body, *rows) == [None, "Mul_squared", "Sqrt_y"]


def test_a_clip_may_be_left_open_by_the_request(blame):
    assert blame("y = Clip(x, a, b)", [1, 2, 3, 4], a=-np.inf, b=np.inf) == [None]


def test_an_infinity_among_weights_is_no_filler(blame):
    assert blame("sum = Add(x, weights)  y = Relu(sum)", [1, 2, 3, 4]) == ["Add_sum"]


@pytest.mark.parametrize("body", ["y = Identity(x)", "a = Squeeze(x, one)  y = Unsqueeze(a, one)"])
def test_a_bad_input_that_no_kernel_reads_is_blamed(blame, body):
    assert blame(body, [1, 2, 3, 4], [1, 2, 3, np.nan]) == [None, "x"]
