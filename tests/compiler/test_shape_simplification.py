import numpy as np
import pytest

from gerund.compiler import compile_model
from tests.compiler.support import assert_matches_onnxruntime, parse, refusal, run, types

CONSTANTS = """int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64[1] v0 = {0}, int64[1] v2 = {2},
    int64[1] v3 = {3}, int64[1] v6 = {6}, int64[1] rest = {-1}"""
# As exporters write it: each size is read from the tensor at hand.
SIZES = """e = Exp(x)  s = Shape(e)
    g0 = Gather(s, i0)  g1 = Gather(s, i1)  g2 = Gather(s, i2)
    b = Unsqueeze(g0, v0)  n = Unsqueeze(g1, v0)  c = Unsqueeze(g2, v0)  bn = Mul(b, n)"""


def model(body):
    parsed = parse(f"g (float[b,n,6] x) => (float[] y) <{CONSTANTS}> {{ {SIZES} {body} }}")
    parsed.graph.output[0].type.tensor_type.ClearField("shape")
    return parsed


def feeds(*shapes):
    return [{"x": np.linspace(0, 1, np.prod(s), dtype=np.float32).reshape(s)} for s in shapes]


@pytest.mark.parametrize(
    ("parts", "target"),
    [("b, n, v2, v3", [0, 0, 2, 3]), ("b, n, rest, v3", [0, 0, -1, 3]), ("bn, c", [-1, 6])],
)
def test_a_reshape_gets_a_constant_target(parts, target):
    source = model(f"t = Concat<axis = 0>({parts})  y = Reshape(e, t)")
    graph = assert_matches_onnxruntime(source, *feeds((2, 5, 6), (1, 1, 6))).graph
    assert types(graph) == ["Exp", "Reshape"]
    assert graph.nodes()[1].input(1).constant.tolist() == target


@pytest.mark.parametrize(
    "parts", ["b, n, v2, v3", "bn, c", "n, b, c", "b, v2, n, v3", "v6, b, n", "v6, bn"]
)
def test_empty_tensors_keep_their_shape(parts):
    source = model(f"t = Concat<axis = 0>({parts})  y = Reshape<allowzero = 1>(e, t)")
    assert_matches_onnxruntime(source, *feeds((0, 5, 6), (2, 0, 6), (0, 0, 6), (2, 5, 6)))


def test_a_target_that_may_not_fit_is_still_checked():
    source = model("t = Concat<axis = 0>(n, v6)  y = Reshape(e, t)")
    assert run(source, *feeds((1, 5, 6)))["y"].shape == (5, 6)
    assert "cannot reshape" in refusal(run, source, *feeds((2, 5, 6)))


def test_sizes_are_read_once_and_from_the_input():
    source = model("""t = Concat<axis = 0>(n, b, c)  r = Reshape(e, t)
        again = Shape(r)  ones = ConstantOfShape(again)  y = Add(r, ones)""")
    graph = assert_matches_onnxruntime(source, *feeds((2, 5, 6))).graph
    reads = [node for node in graph.nodes() if node.op_type == "Shape"]
    assert [node.input(0).name for node in reads] == ["x", "x"]
    assert types(graph).count("Concat") == 1


def test_a_size_that_no_input_has_comes_from_the_earliest_value():
    source = model("""z = NonZero(x)  f = Cast<to = 1>(z)  m = Neg(f)  late = Shape(m)
        count = Gather(late, i1)  r = Range(i0, count, i1)  q = Cast<to = 1>(r)  y = Add(m, q)""")
    graph = assert_matches_onnxruntime(source, *feeds((2, 5, 6))).graph
    assert [node.input(0).name for node in graph.nodes() if node.op_type == "Shape"] == ["z"]


def test_the_passes_settle():
    source = model("r = Range(i0, g1, i1)  y = Cast<to = 1>(r)")
    reports = []
    compile_model(source, on_pass=lambda report, _: reports.append(report))
    assert max(report.round for report in reports if report.rewrites) <= 2


TABLE = "w = Constant<value = float[4,1] {1,2,3,4}>()  p = Slice(w, v0, n, v0)"


def test_a_table_sliced_to_a_size_keeps_that_size_when_it_is_broadcast():
    source = model(f"{TABLE}  a = Add(x, p)  y = Mul(p, a)")
    graph = assert_matches_onnxruntime(source, *feeds((2, 0, 6), (2, 1, 6), (2, 4, 6))).graph
    assert graph.outputs["y"].shape == graph.inputs[0].shape
    assert "do not broadcast" in refusal(run, source, *feeds((2, 5, 6)))


def test_a_table_sliced_past_its_end_is_as_long_as_the_table():
    source = model(f"{TABLE}  z = Shape(p)  y = Cast<to = 1>(z)")
    assert_matches_onnxruntime(source, *feeds((2, 3, 6), (2, 9, 6)))


def test_a_size_that_is_not_followed_leaves_the_others_known():
    source = model("""f = Cast<to = 1>(n)  k = Cast<to = 7>(f)
        t = Concat<axis = 0>(b, k, v2, v3)  y = Reshape(e, t)""")
    graph = assert_matches_onnxruntime(source, *feeds((2, 5, 6))).graph
    batch, _, *rest = graph.outputs["y"].shape
    assert (batch, rest) == (graph.inputs[0].shape[0], [2, 3])


def test_a_quotient_that_may_be_negative_is_not_taken_for_a_size():
    source = model("""m = Sub(n, v6)  k = Div(m, v2)  p = Slice(e, v0, k, v2)
        z = Shape(p)  a = Add(z, k)  y = Cast<to = 1>(a)""")
    assert_matches_onnxruntime(source, *feeds((1, 1, 6), (1, 5, 6), (1, 10, 6)))
