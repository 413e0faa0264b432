import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.graph import Graph, Node, Value
from gerund.graph.dtypes import FLOAT32
from gerund.lower import lower
from gerund.lower.expression import Check
from gerund.lower.fusion import Fuser
from gerund.ops import infer_types
from tests.lower.lowering import (
    Everything,
    assert_close,
    check_native,
    emulated,
    lowered,
    model_of,
    normal,
    reference,
    task_types,
    tasks,
)

X = {"x": normal(3, 5)}


def chain(length, op_type="Neg"):
    graph = Graph()
    value = graph.add_input(Value("x", FLOAT32, (4,)))
    for i in range(length):
        value = graph.add(Node(op_type, f"n{i}", [value], [Value(f"v{i}")])).output
    graph.set_output("y", value)
    infer_types(graph)
    return graph


def operations(node):
    return [term.op for term in node.form.expression.terms if term.args]


def test_a_fusion_keeps_every_name_and_leaves_the_original_alone():
    graph = chain(3)
    graph.nodes()[0].output.aliases = ["also"]
    (fused,) = lower(graph, Everything(), fuse=True).nodes()
    assert (fused.name, fused.output.name, len(graph)) == ("n2", "v2", 3)
    inner = [(node.name, node.output.name, node.output.aliases) for node in fused.body.nodes()]
    assert inner == [("n0", "v0", ["also"]), ("n1", "v1", []), ("n2", "v2", [])]


def test_without_fusion_each_node_is_wrapped_alone():
    nodes = lower(chain(3), Everything(), fuse=False).nodes()
    assert [operations(node) for node in nodes] == [["Neg"]] * 3


def test_a_long_chain_is_cut_into_bounded_groups():
    sizes = [len(node.body) for node in lower(chain(2000), Everything(), fuse=True).nodes()]
    assert (sum(sizes), max(sizes), len(sizes)) == (2000, 32, 63)


def test_control_edges_survive_and_stop_a_merge():
    graph = chain(3)
    graph.nodes()[2].run_after(graph.nodes()[0])
    first, _, last = lower(graph, Everything(), fuse=True).nodes()
    assert list(last.control_inputs) == [first]


def test_a_fusion_that_would_feed_itself_is_refused():
    graph = chain(3)
    first, middle, last = graph.nodes()
    fuser = Fuser(graph, Everything(), merging=True)
    inputs, outputs = [graph.inputs[0], middle.output], [first.output, last.output]
    assert fuser.fuse([first, last], last, inputs, outputs, None) is None
    assert len(graph) == 3


def test_an_unsupported_operator_splits_the_chain():
    class NoTanh(Everything):
        def supports(self, node):
            return "Tanh" not in operations(node)

    model = model_of("a = Neg(x) b = Abs(a) c = Tanh(b) d = Neg(c) y = Exp(d)", X)
    assert [n.form and operations(n) for n in lowered(model, NoTanh()).nodes()] == [
        ["Neg", "Abs"],
        None,
        ["Neg", "Exp"],
    ]


@pytest.mark.parametrize(
    ("body", "outputs", "count"),
    [
        ("a = Neg(x) b = Exp(a) y = Add(a, b)", "y", 1),
        ("a = Neg(x) y = Exp(a)", "y a", 2),
        ("a = Neg(x) b = Softmax(a) y = Add(a, b)", "y", 3),
        ("m = ReduceMax<axes=[1]>(x) e = Exp(m) y = Add(x, e)", "y", 3),
        ("a = MatMul(x, w) b = Softmax(a) y = Add(a, b)", "y", 3),
        ("a = MatMul(x, w) b = Relu(a) y = Exp(b)", "y b", 2),
        ("a = MatMul(x, w) b = Neg(a) c = Exp(b) d = Tanh(c) e = Mul(a, d) y = Add(e, b)", "y", 1),
        ("a = Clip(x, low, high) b = Mean(a, x, low) c = Sum(b) y = Min(c, high, x)", "y", 1),
    ],
)
def test_only_private_values_are_swallowed(body, outputs, count):
    model = model_of(body, X, {"w": normal(5, 5), "low": -0.5, "high": 0.7}, outputs)
    assert len(tasks(check_native(model, X))) == count


def test_the_guard_checks_only_what_could_be_hidden():
    model = model_of("a = Exp(x) b = Mul(a, a) c = Relu(b) d = Sqrt(c) y = Div(x, d)", X)
    expression = lowered(model).nodes()[0].form.expression
    checked = [term.op for term in expression.terms if term.check is not Check.NONE]
    assert (checked, expression.stored) == (["Mul", "Sqrt"], Check.FINITE)


NUMBERS = {
    "half": 0.5, "one": 1.0, "three": 3.0, "root": 2**0.5, "inverse": 0.5**0.5, "cubic": 0.044715,
    "slope": 0.7978845608, "quick": 1.702, "off": 1.42,
}  # fmt: skip
ERF = "u = Div(x, root) e = Erf(u) g = Add(e, one) "
TANH = "t = Tanh(u) g = Add(one, t) h = Mul(half, x) y = Mul(h, g)"


@pytest.mark.parametrize(
    ("body", "found"),
    [
        (ERF + "h = Mul(x, g) y = Mul(h, half)", "Gelu"),
        (ERF + "h = Mul(g, half) y = Mul(x, h)", "Gelu"),
        ("u = Mul(inverse, x) e = Erf(u) g = Add(one, e) h = Mul(x, half) y = Mul(h, g)", "Gelu"),
        ("p = Pow(x, three) q = Mul(p, cubic) r = Add(x, q) u = Mul(r, slope) " + TANH, "Gelu"),
        (
            "p = Mul(x, cubic) q = Mul(p, x) r = Add(q, one) s = Mul(x, slope) u = Mul(s, r) "
            + TANH,
            "Gelu",
        ),
        ("s = Sigmoid(x) y = Mul(x, s)", "Swish"),
        ("u = Mul(x, quick) s = Sigmoid(u) y = Mul(s, x)", "Swish"),
        (ERF.replace("root", "off") + "h = Mul(x, g) y = Mul(h, half)", None),
        (ERF + "h = Mul(u, g) y = Mul(h, half)", None),
        (ERF + "h = Mul(x, g) y = Mul(h, three)", None),
        ("p = Pow(x, three) r = Add(x, p) u = Mul(r, slope) " + TANH, None),
        ("u = Add(x, one) s = Sigmoid(u) y = Mul(s, x)", None),
    ],
)
def test_activations_are_recognised_and_near_misses_are_not(body, found):
    (node,) = check_native(model_of(body, X, NUMBERS), X).nodes()
    assert operations(node) == [found] if found else {"Gelu", "Swish"}.isdisjoint(operations(node))


def test_a_quantised_embedding_is_read_by_the_sum_that_follows():
    inputs = {"ids": np.array([[3, 0, 6]]), "x": normal(1, 3, 9)}
    table = np.random.default_rng(0).integers(0, 256, (7, 9), np.uint8)
    body = (
        "g = Gather(table, ids) d = DequantizeLinear(g, scale, zero) s = Add(d, x) "
        "y = QuantizeLinear(s, scale, zero)"
    )
    model = model_of(body, inputs, {"table": table, "scale": 0.02, "zero": np.uint8(120)})
    assert len(tasks(check_native(model, inputs, tolerance=0))) == 2


def test_work_on_large_weights_is_done_at_load_unless_it_overflows():
    inputs, weights = {"x": normal(2, 300)}, normal(400, 300)
    body = "s = Mul(w, factor) t = Transpose(s) y = MatMul(x, t)"
    model = model_of(body, inputs, {"w": weights, "factor": normal(300)})
    graph = lowered(model)
    assert task_types(graph) == ["MatMul"]
    assert_close(emulated(graph, inputs), reference(model, inputs))
    huge = model_of(body, inputs, {"w": weights, "factor": np.full(300, 3e38, np.float32)})
    assert task_types(lowered(huge)) == ["Mul", "MatMul"]


def masked_names(body, outputs="y", low=-1e9):
    inputs = {"x": normal(4, 4), "keep": np.ones(4, np.float32)}
    model = model_of(body, inputs, {"one": 1.0, "low": low}, outputs)
    graph = lower(compile_model(model, optimisation=0).graph, Everything(), fuse=False)
    return {value.name for value in graph.values() if value.masked and value.producer}


def test_masks_are_marked_from_where_they_start_to_the_softmax():
    scores = "raw = MatMul(x, x) s = Mul(raw, one) "
    body = scores + "b = Cast<to=9>(keep) m = Where(b, one, low) t = Add(s, m) y = Softmax(t)"
    assert masked_names(body) == {"m", "t"}
    assert masked_names(body, low=-np.inf) == masked_names(body, "y m", -np.inf) == {"m", "t"}
    assert masked_names(body, "y m") == set()
    assert masked_names(body.replace("Softmax", "Exp")) == set()
    assert masked_names(scores + "m = Log(keep) t = Add(s, m) y = Softmax(t)") == {"m", "t"}
    assert masked_names(scores + "y = Softmax(s)") == set()
