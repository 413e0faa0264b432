"""Early opsets. ONNX Runtime runs few of these, so most results come from the specification."""

import numpy as np
import pytest

from tests.compiler.support import assert_matches_onnxruntime, parse, refusal, run
from tests.runtime.support import floats

X = floats(2, 3, 3, 3)
V, M = floats(3), floats(3, 3)
CHANNELS = V[:, None, None]


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Add<broadcast = 1, axis = 1>(x, v)", X + CHANNELS),
        (6, "y = Sub<broadcast = 1, axis = 2>(x, v)", X - V[:, None]),
        (6, "y = Mul<broadcast = 1, axis = 1>(x, m)", X * M[:, :, None]),
        (6, "y = Div<broadcast = 1>(x, m)", X / M),
        (6, "y = Add<broadcast = 0, axis = 1>(x, x)", X + X),
        (1, "y = Greater<broadcast = 1, axis = 1>(x, v)", np.greater(X, CHANNELS)),
        (6, "y = PRelu(x, v)", np.where(X < 0, X * CHANNELS, X)),
        (6, "y = PRelu(x, x)", np.where(X < 0, X * X, X)),
        (5, 'y = Cast<to = "DOUBLE">(x)', X.astype(np.float64)),
        (3, "y = Concat(m, m)", np.hstack([M, M])),
        (1, "y = Pad<paddings = [1, 2], value = 7.0>(v)", np.pad(V, (1, 2), constant_values=7)),
        (4, "y = Reshape<shape = [0, -1]>(x)", X.reshape(2, 27)),
        (1, "s = Constant<value = float[2] {1, 2}>()  a, y = Split<axis = 1>(m, s)", M[:, 1:]),
        (
            5,
            "n = Constant<value = float {2}>() a = Constant<value = float {1}>() y = Tile(m, n, a)",
            np.hstack([M, M]),
        ),
        (
            6,
            "y = Upsample<height_scale = 2.0, width_scale = 3.0>(x)",
            X.repeat(2, axis=2).repeat(3, axis=3),
        ),
    ],
)
def test_an_old_call_keeps_its_meaning(opset, body, expected, device):
    model = parse(f"g (float[n,3,3,3] x, float[3] v, float[3,3] m) => (y) {{ {body} }}", opset, 3)
    y = run(model, {"x": X, "v": V, "m": M}, device)["y"]
    np.testing.assert_allclose(y, expected, rtol=1e-6, strict=True)


def test_statistics_for_each_element():
    model = parse(
        """g (float[n,3,2] x, float[3,2] s, float[3,2] b, float[3,2] m, float[3,2] v)
        => (float[n,3,2] y) { [norm] y = BatchNormalization<spatial = 0>(x, s, b, m, v) }""",
        7,
    )
    s, b, m, v = floats(4, 3, 2)
    feed = {"x": floats(5, 3, 2), "s": s, "b": b, "m": m, "v": abs(v)}
    assert assert_matches_onnxruntime(model, feed).source.outputs["y"].producer.name == "norm"


SCAN = """g (float[b,2] first, float[b,t,2] x, float[2] w, int64[b] lengths)
    => (float[b,2] last, float[b,t,2] sums) {{
    last, sums = Scan({}, first, x) <num_scan_inputs = 1, directions = [1],
        body = step (float[2] old, float[2] row) => (float[2] new, float[2] out) {{
            weighed = Mul(row, w)  new = Add(old, weighed)  out = Neg(new) }}> }}"""


def test_the_scan_of_opset_8_has_a_batch_axis():
    feed = {"first": floats(3, 2), "x": floats(3, 4, 2), "w": floats(2), "lengths": np.full(3, 4)}
    assert_matches_onnxruntime(parse(SCAN.format('""'), 8), feed)
    assert "sequence_lens is not supported" in refusal(run, parse(SCAN.format("lengths"), 8), feed)
