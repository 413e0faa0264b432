"""Strings in graphs: through the passes, a .gem file and each driver."""

import numpy as np
import onnx
import pytest

import gerund
from gerund.compiler import compile_model
from gerund.format import read_gem, write_gem
from gerund.format.gem import PREAMBLE
from gerund.graph import GraphBuilder
from tests.compiler.support import refusal, run
from tests.runtime.support import load, parse, run_onnxruntime

AWKWARD = np.array([["", "sí", "a\0"], ["\0", "日本語🙂", "sí"]], object)
PICKS = np.array([[1, 0, 1], [0, 1, 1]], np.int64)
GIVEN = "g (string[n, 3] x, int64[n, 3] i) => (y)"


def assert_agrees(model, inputs, device):
    outputs, expected = run(model, inputs, device), run_onnxruntime(model, inputs)
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, strict=True)
        assert array.dtype != object or all(type(text) is str for text in outputs[name].flat)


@pytest.mark.parametrize(
    "body",
    [
        "{ y = Identity(x) }",
        '<string[2] names = {"no", "sí"}> { y = Gather(names, i) }',
        "<int64[1] s = {-1}, int64 at = {2}> { flat = Reshape(x, s)  y = Gather(flat, at) }",
        "{ y = GatherElements(x, i) }",
        "<int64[2] at = {0, 2}> { y = GatherND(x, at) }",
        "{ y = ScatterElements<axis = 1>(x, i, x) }",
        "{ t = Transpose(x)  y = Concat<axis = 1>(t, t) }",
        "{ s = Shape(i)  flat = Flatten<axis = 0>(x)  y = Reshape(flat, s) }",
        "{ s = Shape(x)  t = Transpose(i)  r = Reshape(t, s)  y = Add(r, i) }",
        '{ k = Constant<value_string = "sí">()  y = Equal(x, k) }',
        '<string k = {"none"}> { c = Cast<to = 9>(i)  y = Where(c, x, k) }',
        "<int64[3] s = {2, 1, 1}> { y = Expand(x, s) }",
        "<int64[2] r = {1, 2}> { y = Tile(x, r) }",
        "<int64[1] a = {1}, int64[1] b = {9}> { y = Slice(x, a, b, a) }",
        "{ a, b, y = Split<axis = 1, num_outputs = 3>(x) }",
        "<bool[3] c = {1, 0, 1}> { y = Compress<axis = 1>(x, c) }",
        "{ y = Unique(x) }",
        "{ y = Unique<axis = 1, sorted = 0>(x) }",
        '<int64 depth = {2}, string[2] v = {"off", "on"}> { y = OneHot(i, depth, v) }',
        "<int64[3] lengths = {2, 1, 2}> { y = ReverseSequence(x, lengths) }",
        "{ t = Cast<to = 8>(i)  f = Cast<to = 1>(t)  y = Add(f, f) }",
        """<int64 two = {2}> { y = Loop(two, "", x) <body = b (int64 n, bool c, string[?, 3] s)
            => (bool d, string[?, 3] t) { d = Identity(c)  t = Concat<axis = 0>(s, x) }> }""",
    ],
)
def test_operators_agree_with_onnxruntime(body, device):
    assert_agrees(parse(f"{GIVEN} {body}", 19), {"x": AWKWARD, "i": PICKS}, device)


def cast(source, target):
    number = onnx.TensorProto.DataType.Value(target.upper())
    return parse(f"g ({source}[n] x) => (y) {{ y = Cast<to = {number}>(x) }}", 19)


FLOATS = [0, -0.0, 1, 0.1, 60000, 1 / 3, 1e-7, np.nan, np.inf, -np.inf]
INTEGERS = ["1", " 2", "3 ", "-1.9", "1e3", "12abc", "0x10", "1_0", "300", "-1", "007", "0.5"]


@pytest.mark.parametrize(
    ("source", "target", "x"),
    [
        ("float", "string", np.array([*FLOATS, 123456789], np.float32)),
        ("double", "string", np.array([*FLOATS, 1e300])),
        ("float16", "string", np.array(FLOATS, np.float16)),
        ("bool", "string", np.array([True, False])),
        ("int8", "string", np.array([-3, 65], np.int8)),
        ("string", "float", np.array([*INTEGERS, "+INF", "nan", ".5", "1e39"], object)),
        ("string", "int64", np.array([*INTEGERS, str(-(2**63))], object)),
        ("string", "uint8", np.array(INTEGERS, object)),
        ("string", "uint64", np.array([*INTEGERS, str(2**64 - 1)], object)),
        ("string", "bool", np.array(INTEGERS, object)),
    ],
)
def test_casts_agree_with_onnxruntime(source, target, x):
    assert_agrees(cast(source, target), {"x": x}, "emulator")


@pytest.mark.parametrize(
    ("target", "text", "problem"),
    [
        ("float", "", "'' is not a number"),
        ("float", "٣", "'٣' is not a number"),
        ("double", "1e400", "'1e400' is too large"),
        ("int64", "true", "'true' is not an integer"),
        ("int64", str(2**63), "too large for 64 bits"),
    ],
)
def test_a_cast_names_the_text_that_is_no_number(target, text, problem):
    assert problem in refusal(run, cast("string", target), {"x": [text]})


def test_numbers_beside_strings_stay_native():
    text = """g (float[n, 2] x) => (label) <string[2] names = {"no", "sí"}> {
        p = Tanh(x)  best = ArgMax<axis = 1, keepdims = 0>(p)  label = Gather(names, best) }"""
    with load(text, "cpu") as model:
        runs = {node["operators"][0]: node["runs"] for node in model.describe()["kernels"]}
        assert (runs["Tanh"], runs["Gather"]) == ("native", "numpy")
        assert model.outputs[0].dtype == "str"


def test_operands_that_do_not_fit_are_refused():
    model = parse("g (string[n, m] x, int64[a, b] i) => (y) { y = GatherElements(x, i) }")
    assert "reach past data" in refusal(run, model, {"x": [["a"]], "i": PICKS})


@pytest.mark.parametrize(
    "x",
    [["sí", ""], ("sí".encode(), b""), np.array(["sí", ""]), np.array(["sí", ""], "T")],
    ids=["list", "bytes", "unicode", "variable"],
)
def test_any_kind_of_text_is_taken(x):
    (y,) = run(parse("g (string[n] x) => (y) { y = Identity(x) }"), {"x": x}).values()
    assert (y.dtype, y.tolist()) == (object, ["sí", ""])


@pytest.mark.parametrize(
    ("x", "problem"),
    [
        (["a", "\ud800"], r"holds '\ud800' at [1], which has a lone surrogate"),
        ([b"\xff"], r"holds b'\xff' at [0], which is not valid UTF-8"),
        (["a", None], "holds None at [1], which is not a string"),
        (np.ones(1), "(str[n]) has the wrong type: got float64"),
    ],
)
def test_what_is_not_text_is_refused(x, problem):
    assert problem in refusal(run, parse("g (string[n] x) => (y) { y = Identity(x) }"), {"x": x})


def with_table(*texts):
    model = parse("g (int64[n] i) => (y) { y = Gather(table, i) }")
    model.graph.initializer.add(name="table", data_type=8, dims=[len(texts)], string_data=texts)
    return model


def test_a_file_keeps_every_string_and_only_then_needs_version_2(tmp_path):
    path = tmp_path / "model.gem"
    write_gem(compile_model(with_table(*map(str.encode, AWKWARD.flat))), path)
    assert run(read_gem(path), {"i": np.arange(6)})["y"].tolist() == list(AWKWARD.flat)
    assert PREAMBLE.unpack_from(path.read_bytes())[1] == 2
    write_gem(compile_model(parse("g (float[n] x) => (y) { y = Neg(x) }")), path)
    assert PREAMBLE.unpack_from(path.read_bytes())[1] == 1


def test_a_constant_that_is_not_utf_8_is_refused():
    problem = r"tensor 'table': the string b'caf\xe9' is not valid UTF-8"
    assert problem in refusal(compile_model, with_table(b"caf\xe9"))


def test_a_built_graph_with_strings_runs_on_two_devices():
    b = GraphBuilder("labels")
    picks = b.op("Abs", b.input("i", np.int64, ["n"]))
    b.output("y", b.op("Gather", b.constant(["a\0", "é"]), picks))
    with gerund.Session("emulator:0,emulator:1", cut="batch") as session:
        session.add_graph(0, b.build())
        assert session.run_graph(0, {"i": np.array([-1, 0])})["y"].tolist() == ["é", "a\0"]
