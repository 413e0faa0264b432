import numpy as np
import onnx
import pytest

from gerund.compiler import compile_model
from tests.compiler.support import assert_matches_onnxruntime, parse, types

FEED = {"x": np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)}


@pytest.mark.parametrize("batch", ["2", "n"])
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [2, 1])
def test_a_converted_softmax_over_the_last_axis_stands_alone(batch, op_type, axis):
    old = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 11]>
        g (float[{batch},4,4] x) => (float[{batch},4,4] y) {{ y = {op_type}<axis = {axis}>(x) }}""")
    converted = onnx.version_converter.convert_version(old, 21)
    assert (types(compile_model(converted).graph) == [op_type]) == (axis == 2)
    assert_matches_onnxruntime(converted, FEED)


@pytest.mark.parametrize(
    ("body", "is_kept"),
    [
        ("r = Softmax(f)  y = Reshape(r, s)", False),
        ("r = Softmax<axis = 0>(f)  y = Reshape(r, s)", True),
        ("r = Softmax(f)  z = Reshape(r, s)  m = ReduceMax(r)  y = Add(z, m)", True),
    ],
)
def test_only_a_softmax_that_is_shaped_back_loses_its_flatten(body, is_kept):
    source = parse(f"""g (float[n,4,4] x) => (float[n,4,4] y) {{
        s = Shape(x)  f = Flatten<axis = 2>(x)  {body} }}""")
    assert ("Flatten" in types(compile_model(source).graph)) == is_kept
    assert_matches_onnxruntime(source, FEED)
