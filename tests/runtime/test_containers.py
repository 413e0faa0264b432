"""Sequences and optionals inside a graph, against ONNX Runtime."""

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.format import read_gem, write_gem
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug.diagnosis import explain
from gerund.runtime.debug.watchlist import dump_run
from gerund.runtime.model import LoadedModel
from gerund.wire.selection import Selection
from tests.compiler.support import refusal, run
from tests.runtime.support import floats, load, parse, run_onnxruntime

HEAD = """g (float[n, 6] x, int64 k, bool c) => (y) <int64 zero = {0}, int64 one = {1},
    int64 four = {4}, int64 last = {-1}, int64[2] sizes = {1, 5}>"""
INPUTS = {"x": floats(5, 6), "k": np.array(2), "c": np.array(True)}

# Their structure is known when compiling, or each part can be read without the others.
UNPACKED = {
    "split": "s = SplitToSequence<axis = 1>(x, four)  y = SequenceAt(s, last)",
    "sizes": "s = SplitToSequence<axis = -1>(x, sizes)  y = SequenceAt(s, one)",
    "unbind": "s = SplitToSequence<axis = 1, keepdims = 0>(x)  y = SequenceAt(s, four)",
    "unbind_rows": "s = SplitToSequence<keepdims = 0>(x)  y = SequenceAt(s, k)",
    "unbind_as_pytorch_does": "s = SplitToSequence<keepdims = 0>(x, one)  y = SequenceAt(s, last)",
    "unbind_columns_as_pytorch_does": """s = SplitToSequence<axis = 1, keepdims = 0>(x, one)
        y = ConcatFromSequence<axis = 0>(s)""",
    "sizes_keep_the_axis": """s = SplitToSequence<axis = 1, keepdims = 0>(x, sizes)
        y = SequenceAt(s, zero)""",
    "split_rows": "s = SplitToSequence(x, four)  y = SequenceAt(s, last)",
    "single_rows": "s = SplitToSequence(x)  y = SequenceAt(s, one)",
    "chunks_of_a_given_size": "s = SplitToSequence(x, k)  y = SequenceAt(s, one)",
    "split_twice": """s = SplitToSequence<axis = 1>(x, four)  a = SequenceAt(s, zero)  b = Neg(a)
        t = SplitToSequence<axis = 1>(b)  y = ConcatFromSequence<axis = 0>(t)""",
    "append_and_stack": """e = SequenceEmpty()  a = SequenceInsert(e, x)  m = Neg(x)
        b = SequenceInsert(a, m, zero)  d = SequenceInsert(b, x, last)  f = SequenceErase(d, one)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(f)""",
    "length": "s = SequenceConstruct(x, x, x)  y = SequenceLength(s)",
    "optional": "o = Optional(x)  v = OptionalGetElement(o)  y = Neg(v)",
    "empty_optional": "o = Optional<type = float[2]>()  y = OptionalHasElement(o)",
}
PACKED = {
    "all_rows": """s = SplitToSequence(x, k)  t = SequenceErase(s, zero)
        y = ConcatFromSequence<axis = 0>(t)""",
    "items_of_two_ranks": """r = ReduceSum<keepdims = 0>(x)  s = SequenceConstruct(x, x, r)
        v = SequenceAt(s, k)  y = Abs(v)""",
    "strings": """t = Cast<to = 8>(x)  s = SequenceConstruct(t, t, t)  y = SequenceAt(s, k)""",
    "appended_in_a_loop": """e = SequenceEmpty()  rows = SplitToSequence<keepdims = 0>(x)
        s = Loop(four, "", e) <body = b (int64 i, bool go, seq(float[6]) old) => (on, new) {
            on = Identity(go)  row = SequenceAt(rows, i)  t = Tanh(row)
            new = SequenceInsert(old, t) }>
        stacked = ConcatFromSequence<axis = 0, new_axis = 1>(s)  y = Softmax(stacked)""",
    "chosen_by_if": """s = If(c) <then_branch = t () => (p) { p = SequenceConstruct(x, x) },
                                  else_branch = e () => (q) { q = SequenceEmpty() }>
        y = ConcatFromSequence<axis = 1>(s)""",
    "optional_by_if": """o = If(c) <then_branch = t () => (p) { p = Optional(x) },
            else_branch = e () => (q) { q = Optional<type = float[?, 6]>() }>
        y = OptionalGetElement(o)""",
    "mapped": """s = SplitToSequence(x, k)  total = ReduceSum(x)
        t = SequenceMap(s, total) <body = b (float[?, 6] part, float[1, 1] by) => (float[?, 6] r) {
            d = Div(part, by)  r = Mul(d, total) }>
        y = ConcatFromSequence<axis = 0>(t)""",
}


def text_of(name):
    return f"{HEAD} {{ {(UNPACKED | PACKED)[name]} }}"


@pytest.mark.parametrize(("device", "optimisation"), [("emulator", 0), ("cpu", 1)])
@pytest.mark.parametrize("name", UNPACKED | PACKED)
def test_a_stored_model_agrees_with_onnxruntime(name, device, optimisation, tmp_path):
    model = parse(text_of(name), 18)
    write_gem(compile_model(model, optimisation=optimisation), tmp_path / "model.gem")
    y = run(read_gem(tmp_path / "model.gem"), INPUTS, device)["y"]
    expected = run_onnxruntime(model, INPUTS)["y"]
    if y.dtype == object:
        assert y.tolist() == expected.tolist()
    else:
        np.testing.assert_allclose(y, expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize("name", UNPACKED)
def test_known_structure_is_rewritten_away(name):
    graph = compile_model(parse(text_of(name), 18)).graph
    assert not [node for node in graph.nodes() if node.touches_objects]


def test_a_chain_of_splits_is_unpacked_however_long():
    layer = "s{0} = SplitToSequence<axis = 1>(x{0}, one)  x{1} = ConcatFromSequence<axis = 1>(s{0})"
    layers = "\n".join(layer.format(i, i + 1) for i in range(20))
    model = parse(f"g (float[n, 2] x0) => (x20) <int64 one = {{1}}> {{ {layers} }}")
    assert not any(node.touches_objects for node in compile_model(model).graph.nodes())


def test_work_on_items_runs_natively_when_their_rank_is_known():
    with load(text_of("appended_in_a_loop"), "cpu") as model:
        runs = {node["operators"][0]: node["runs"] for node in model.describe()["kernels"]}
        assert (runs["Tanh"], runs["Softmax"]) == ("native", "native")


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("items_of_two_ranks", {"k": 3}, "position 3 is outside a sequence of length 3"),
        ("chunks_of_a_given_size", {"k": 5}, "index 1 is outside"),
        ("all_rows", {"k": 0}, "cannot split into parts of size 0"),
        ("chosen_by_if", {"c": False}, "need at least one array"),
        ("optional_by_if", {"c": False}, "the optional is empty"),
    ],
)
def test_what_a_container_lacks_is_an_error(name, changes, problem):
    message = refusal(run, parse(text_of(name), 18), INPUTS | changes)
    assert message.startswith("invalid_argument")
    assert problem in message


@pytest.mark.parametrize("name", ["split_twice", "appended_in_a_loop"])
def test_dumps_show_the_tensors_around_a_sequence(name):
    with load(text_of(name)) as model:
        records = list(dump_run(model, INPUTS, Selection(ops=["*"], data="tensor", mode="all")))
    x = INPUTS["x"]
    wanted, expected = ("a", x[:, :4]) if name == "split_twice" else ("row", x[3])
    shown = {record.tensor_name: record.array for record in records}
    np.testing.assert_array_equal(shown[wanted], expected)
    assert "s" not in shown


def test_an_overflow_is_traced_through_a_sequence():
    text = """g (float[n] x, int64 k) => (y) { [logarithm] l = Log(x)
        s = SequenceConstruct(x, l)  v = SequenceAt(s, k)  y = Neg(v) }"""
    inputs = {"x": np.float32([-1]), "k": np.array(1)}
    with LoadedModel(compile_model(parse(text)), LoadOptions("emulator")) as model:
        assert explain(model, inputs, model.run(inputs)).op_name == "logarithm"
