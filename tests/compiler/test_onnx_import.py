import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gerund.compiler import compile_model
from gerund.ops import OPERATORS
from tests.compiler.support import (
    assert_matches_onnxruntime,
    floats,
    ints,
    parse,
    refusal,
    run,
    types,
)

X = {"x": floats(1, -2, 3)}


def test_constant_nodes_become_values():
    model = parse("""g (float[3] x) => (float[3] y, int64[2] c) {
        a = Constant<value_float = 2.5>()  c = Constant<value_ints = [4, 5]>()  y = Mul(x, a) }""")
    assert types(assert_matches_onnxruntime(model, X).source) == ["Mul"]


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
def test_an_initializer_is_a_default_from_ir_version_4(ir_version, inputs):
    text = "g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Add(x, w) }"
    graph = compile_model(parse(text, 9, ir_version)).graph
    assert [value.name for value in graph.inputs] == inputs
    assert list(graph.defaults) == inputs[1:]


@pytest.mark.parametrize("indices", [ints(1, 2), ints([0, 1], [1, 0])])
def test_sparse_initializer(indices):
    model = parse("g () => (float[2,2] y) { y = Neg(w) }")
    parts = numpy_helper.from_array(floats(5, 7), "w"), numpy_helper.from_array(indices)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert run(model, {})["y"].tolist() == [[0, -5], [-7, 0]]


def test_only_real_names_tie_sizes_together():
    model = parse("g (float[n,n,a,a,a,a,a,a] x) => (float[] y) { y = Relu(x) }")
    dims = model.graph.input[0].type.tensor_type.shape.dim
    for dim, name in zip(dims[2:], ["?", "?", "None", "None", "-1"], strict=False):
        dim.dim_param = name
    dims[7].dim_value = -1
    shape = compile_model(model).graph.inputs[0].shape
    assert [dim.name for dim in shape] == ["n", "n", *[None] * 6]
    assert len(set(shape)) == 7


def test_nodes_get_unique_names_that_avoid_imported_ones():
    model = parse("g (float[3] x) => (float[3] y) { a = Neg(x) b = Abs(a) c = Exp(b) y = Log(c) }")
    for node, name in zip(model.graph.node, ["", "same", "same", "Neg_a"], strict=True):
        node.name, node.domain = name, "ai.onnx"
    nodes = compile_model(model).source.nodes()
    assert [node.name for node in nodes] == ["Neg_a~1", "same", "same~1", "Neg_a"]
    assert {node.domain for node in nodes} == {""}


def test_nodes_may_come_in_any_order():
    model = parse("g (float[3] x) => (float[3] y) { y = Neg(a)  a = Abs(x) }")
    assert run(model, X)["y"].tolist() == [-1, -2, -3]


def test_local_functions_are_inlined_with_their_attributes():
    model = parse("""
        g (float[3] x) => (float[3] y, float[3] z, float[3] w) {
            [first] y = local.Twice<slope = 0.5>(x)
            z, w = local.Pair(y)
        }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope> (a) => (b) { t = local.Leak<slope: float = @slope>(a)  b = local.Leak(t) }
        <domain: "local", opset_import: ["": 18]>
        Pair (a, low) => (b, a) { b = Clip(a, low) }
    """)
    assert [array.tolist() for array in run(model, X).values()] == [[1, -0.25, 3]] * 3
    nodes = compile_model(model).source.nodes()
    assert [node.output.name for node in nodes][1:] == ["y", "z", "w"]
    assert nodes[1].name == "first"


def test_an_operator_is_expanded_through_its_function_body(monkeypatch):
    monkeypatch.setattr("gerund.compiler.support.OPERATORS", OPERATORS.keys() - {("", "Softsign")})
    model = parse("g (float[3] x) => (float[3] y) { y = Softsign(x) }")
    source = assert_matches_onnxruntime(model, X).source
    assert "Div" in types(source)
    assert source.outputs["y"].name == "y"


def test_a_reference_operator_gets_a_type_or_is_refused():
    model = parse("""g (float high) => (float[4,9] y)
        <int64 bins = {4}, int64 length = {16}, int64 rate = {8000}, float low = {0}> {
        m = MelWeightMatrix(bins, length, rate, low, high)  y = Transpose(m) }""")
    output = assert_matches_onnxruntime(model, {"high": np.array(4000, np.float32)}).graph.outputs[
        "y"
    ]
    assert (output.dtype, output.rank) == (np.float32, 2)
    assert "MelWeightMatrix" in refusal(compile_model, model, reference=False)


def test_subgraphs_are_closed():
    model = parse("""g (float[3] x, bool c, int64 n) => (float[3] y, float[?,3] all, float[3] z)
        <float k = {2}> {
        e = Exp(x)
        y, all = Loop(n, "", x) <body = b (int64 i, bool go, float[3] s)
                                       => (bool on, float[3] t, float[3] row) {
            on = Identity(go)
            t = If(c) <then_branch = yes () => (float[3] p) { p = Mul(s, k) },
                       else_branch = no () => (float[3] q) { q = Add(s, e) }>
            row = Identity(t)
        }>
        z = Neg(y)
    }""")
    feeds = [{**X, "c": np.array(c), "n": np.array(3)} for c in (True, False)]
    loop = assert_matches_onnxruntime(model, *feeds).source.nodes()[1]
    assert [value.name for value in loop.inputs[3:]] == ["c", "e"]
    choice = loop.attrs["body"].nodes()[1]
    assert choice.attrs["captures"] == 2
    assert [len(branch.inputs) for branch in choice.subgraphs] == [2, 2]


def test_a_subgraph_may_return_one_value_twice_or_an_outer_one():
    model = parse("""g (float[3] x, bool c) => (float[3] y, float[3] z) {
        y, z = If(c) <then_branch = yes () => (float[3] p, float[3] p) { p = Neg(x) },
                      else_branch = no () => (float[3] x, float[3] x) {}> }""")
    for condition, sign in ((True, -1), (False, 1)):
        outputs = run(model, {**X, "c": np.array(condition)})
        assert outputs["y"].tolist() == outputs["z"].tolist() == (sign * X["x"]).tolist()


def test_unknown_operators_are_listed_together():
    model = parse("""g (float[3] x, bool c) => (float[3] y) {
        a = Frob(x)  b = vendor.Relu(a)  d = Snapshot(b)
        y = If(c) <then_branch = t () => (float[3] p) { p = local.F(d) },
                   else_branch = e () => (float[3] q) { q = Frob(d) }> }
        <domain: "local", opset_import: ["": 18]> F (a) => (b) { b = Hidden(a) }""")
    listed = "Frob, Hidden, Snapshot, vendor.Relu"
    assert refusal(compile_model, model) == f"unsupported: unsupported operators: {listed}"


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        ("string[1] x", "y = Neg(x)", "input 0 cannot be str"),
        ("seq(float[1]) x", "y = Identity(x)", "must be tensors, unlike 'x' (sequence of float32)"),
        ("optional(float[1]) x", "y = Identity(x)", "must be tensors, unlike 'x' (optional of"),
        ("map(int64, float[1]) x", "y = Identity(x)", "the map type is not supported"),
        ("float[1] x", "s = SequenceConstruct(x) y = Neg(s)", "takes tensors, not s: sequence"),
        ("float[1] x", "y = Add(x)", "Add 'Add_y' has 1 input, but takes at least 2"),
        ("float[1] x", 'y = Add(x, "")', "lacks its input B"),
        ("float[1] x", "y = Cast(x)", "lacks its attribute to"),
        ("float[1] x", 'y = Softmax<axis = "a">(x)', "attribute axis to be int, not string"),
        ("float[1] x, int32[1] i", "y = Add(x, i)", "mixes float32 and int32"),
        ("float[1] x", "y = Gather(x, x)", "indices to be int32 or int64, not float32"),
        ("float[1] x", "y = Neg(nowhere)", "reads 'nowhere', which nothing defines"),
        ("float[1] x", "y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("float[1] x", "y = Neg(a) a = Neg(y)", "has a cycle"),
    ],
)
def test_bad_models_are_refused(inputs, body, message):
    assert message in refusal(compile_model, parse(f"g ({inputs}) => (float[1] y) {{ {body} }}"))


def test_a_recursive_function_is_refused():
    model = parse("""g (float[1] x) => (float[1] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }""")
    assert "nest more than 32 deep" in refusal(compile_model, model)


def test_a_future_opset_is_refused():
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }", opset=999)
    assert "uses opset 999; the newest supported is" in refusal(compile_model, model)


def test_truncated_empty_and_foreign_files_get_one_message(tmp_path):
    whole = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    del whole.opset_import[1:]
    content, path = whole.SerializeToString(), tmp_path / "model.onnx"
    tensor = onnx.TensorProto(dims=[2], data_type=1).SerializeToString()
    for damaged in [*(content[:end] for end in range(len(content))), b"<html>", tensor]:
        path.write_bytes(damaged)
        assert refusal(compile_model, path).endswith("is truncated or not an ONNX model")
    assert refusal(compile_model, tmp_path / "absent.onnx").startswith("not_found: cannot read")
    # A folder stands for the model in it.
    assert refusal(compile_model, tmp_path) == refusal(compile_model, path)


def test_a_name_that_is_not_text_is_refused():
    content = parse("g (float[1] x) => (float[1] y) { [name] y = Neg(x) }").SerializeToString()
    model = onnx.ModelProto.FromString(content.replace(b"name", b"na\xffe"))
    assert "is not valid UTF-8" in refusal(compile_model, model)


def test_a_deep_chain_needs_no_recursion():
    steps = [f"v{i + 1} = {('Identity', 'Neg')[i % 2]}(v{i})" for i in reversed(range(3000))]
    model = parse(f"g (float[1] v0) => (float[1] v3000) {{ {' '.join(steps)} }}")
    assert len(compile_model(model).graph) == 1500
