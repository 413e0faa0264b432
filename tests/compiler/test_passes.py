import numpy as np
import pytest
from onnx import numpy_helper

from gerund.compiler import compile_model
from tests.compiler.support import (
    after_pass,
    assert_matches_onnxruntime,
    floats,
    parse,
    refusal,
    run,
    types,
)

X = {"x": floats([-1.5, 0.5, 300.7], [2, -3, 4])}


def model(body, constants="", output="float[] y"):
    parsed = parse(f"g (float[2,3] x) => ({output}) <{constants}> {{ {body} }}")
    for info in parsed.graph.output:
        info.type.tensor_type.ClearField("shape")
    return parsed


def test_snapshot_forwards_and_keeps_every_name():
    source = model("a = Identity(x)  b, mask = Dropout(a)  c = Neg(b)  y = Identity(c)")
    graph = after_pass(source, "snapshot")
    assert types(graph) == ["Neg"]
    assert sorted(graph.inputs[0].aliases) == ["a", "b"]
    assert (graph.outputs["y"].name, graph.outputs["y"].aliases) == ("c", ["y"])


@pytest.mark.parametrize(
    "body",
    ["y = Dropout(x, half, yes)", "d, mask = Dropout(x)  y = Cast<to = 1>(mask)"],
    ids=["training", "mask used"],
)
def test_snapshot_keeps_a_dropout_that_does_something(body):
    assert "Dropout" in types(
        after_pass(model(body, "float half = {0.5}, bool yes = {1}"), "snapshot")
    )


def test_folding_computes_constants_under_their_names():
    source = model("a = Add(k, k)  b = Mul(a, a)  y = Add(x, b)", "float k = {1.5}")
    (add,) = after_pass(source, "constant_folding").nodes()
    assert (add.input(1).name, add.input(1).constant.item()) == ("b", 9)


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y = Transpose(w)", ["Transpose"]),
        ("y = Mul(w, k)", ["Mul"]),
        ("y = ConstantOfShape(huge)", ["ConstantOfShape"]),
        ("y = RandomUniformLike(k)", ["RandomUniformLike"]),
        ("y = Log(k)", ["Log"]),
        ("y = Gather(w, huge)", ["Gather"]),
        ("y = Flatten<axis = 0>(w)", []),
        ("y = ReduceSum(w)", []),
    ],
)
def test_folding_leaves_weights_randomness_overflows_and_errors(body, kept):
    source = model(body, "float k = {-1}, int64[2] huge = {100000, 100000}")
    source.graph.initializer.append(numpy_helper.from_array(np.ones((300, 300), np.float32), "w"))
    assert types(after_pass(source, "constant_folding")) == kept


@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        ("Add(x, k)", "Add(x, same)", True),
        ("Add(x, k)", "Add(x, other)", False),
        ("Mul(x, zero)", "Mul(x, minus_zero)", False),
        ("Softmax<axis = 0>(x)", "Softmax<axis = 0>(x)", True),
        ("Softmax<axis = 0>(x)", "Softmax<axis = 1>(x)", False),
        ("RandomUniformLike(x)", "RandomUniformLike(x)", False),
    ],
)
def test_common_subexpressions(first, second, merged):
    constants = "float k = {1}, float same = {1}, float other = {2}, "
    constants += "float zero = {0}, float minus_zero = {-0.0}"
    source = model(f"a = {first}  b = {second}  y = Sub(a, b)", constants)
    assert len(after_pass(source, "common_subexpressions")) == (2 if merged else 3)


def test_dead_code():
    source = model("a = Exp(x)  b = Log(a)  c = Add(a, b)  y = Neg(x)")
    assert types(after_pass(source, "dead_code")) == ["Neg"]


@pytest.mark.parametrize(
    ("first", "second", "perms"),
    [
        ("<perm = [1, 2, 0]>", "<perm = [2, 0, 1]>", []),
        ("", "", []),
        ("<perm = [1, 2, 0]>", "<perm = [1, 2, 0]>", [[2, 0, 1]]),
        ("<perm = [1, 0, 2]>", "", [[2, 0, 1]]),
    ],
)
def test_transposes_are_joined(first, second, perms):
    source = parse(f"""g (float[2,3,4] x) => (float[?,?,?] y) {{
        t = Transpose{first}(x)  y = Transpose{second}(t) }}""")
    feed = {"x": np.arange(24, dtype=np.float32).reshape(2, 3, 4)}
    graph = assert_matches_onnxruntime(source, feed).graph
    assert [node.attrs["perm"] for node in graph.nodes()] == perms


@pytest.mark.parametrize(
    ("chain", "kept"),
    [([1], []), ([11, 1], []), ([11, 6, 1], [6, 1]), ([10, 1], [10, 1]), ([6, 7, 1], [6, 1])],
)
def test_only_casts_that_lose_nothing_go(chain, kept):
    names = ["x", *(f"v{i}" for i in range(len(chain) - 1)), "y"]
    steps = [f"{names[i + 1]} = Cast<to = {to}>({names[i]})" for i, to in enumerate(chain)]
    source = model(" ".join(steps))
    assert [node.attrs["to"] for node in compile_model(source).graph.nodes()] == kept
    np.testing.assert_array_equal(run(source, X)["y"], run(source, X, optimisation=0)["y"])


def test_dimension_adjust_leaves_one_view_and_drops_the_axes():
    source = model(
        "a = Unsqueeze(x, axes)  b = Flatten<axis = 0>(a)  y = Neg(b)", "int64[1] axes = {0}"
    )
    flatten = after_pass(source, "dimension_adjust").outputs["y"].producer.input(0).producer
    assert (flatten.op_type, flatten.input(0).name) == ("Reshape", "x")
    graph = assert_matches_onnxruntime(source, X).graph
    assert types(graph) == ["Reshape", "Neg"]
    assert "axes" not in [value.name for value in graph.values()]


def test_dimension_adjust_removes_a_round_trip():
    source = model("a = Unsqueeze(x, axes)  y = Squeeze(a, axes)", "int64[1] axes = {1}")
    assert types(assert_matches_onnxruntime(source, X).graph) == []


def test_dimension_adjust_leaves_unknown_shapes():
    source = parse("g (float[n] x) => (float[1,n] y) <int64[1] a = {0}> { y = Unsqueeze(x, a) }")
    assert types(compile_model(source).graph) == ["Unsqueeze"]


def test_a_reshape_that_cannot_fit_still_fails():
    source = model("a = Reshape(x, bad)  y = Flatten(a)", "int64[1] bad = {5}")
    assert "cannot reshape" in refusal(run, source, X)


@pytest.mark.parametrize(("rows", "kept"), [(2, ["Neg", "Exp"]), (5, [])])
def test_an_if_on_a_known_size_becomes_its_branch(rows, kept):
    source = model(
        """s = Shape<end = 1>(x)  c = Equal(s, rows)
        y = If(c) <then_branch = t () => (float[2,3] p) { n = Neg(x)  p = Exp(n) },
                   else_branch = e () => (float[2,3] q) { q = Identity(x) }>""",
        f"int64[1] rows = {{{rows}}}",
    )
    assert types(assert_matches_onnxruntime(source, X).graph) == kept


def test_passes_enter_subgraphs_and_move_constants_in():
    source = parse("""g (float[2,3] x, bool c) => (float[2,3] y) <float k = {2}> {
        kk = Mul(k, k)  e = Exp(x)
        y = If(c) <then_branch = t () => (float[2,3] p) { m = Neg(kk)  p = Add(x, m) },
                   else_branch = e () => (float[2,3] q) { dead = Abs(e)  q = Identity(x) }> }""")
    feeds = [{**X, "c": np.array(c)} for c in (True, False)]
    (choice,) = assert_matches_onnxruntime(source, *feeds).graph.nodes()
    assert [value.name for value in choice.inputs] == ["c", "x"]
    assert [types(branch) for branch in choice.subgraphs] == [["Add"], []]
