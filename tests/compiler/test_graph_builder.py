import numpy as np
import pytest

import gerund
from gerund.compiler import compile_model
from gerund.graph import GraphBuilder
from tests.compiler.support import after_pass, floats, ints, node_named, refusal, run, types


@pytest.fixture
def b():
    return GraphBuilder()


@pytest.fixture
def x(b):
    return b.input("x", np.float32, [2])


def waits_for(graph, name):
    return sorted(node.name for node in node_named(graph, name).control_inputs)


def test_inputs_constants_and_several_outputs(b, device):
    x = b.input("x", np.float32, ["n", 2])
    scale = b.input("scale", np.float32, [], default=10)
    left, right = b.node("Split", [x, ints(1, 1)], {"axis": 1}, outputs=2).outputs
    b.output("y", b.op("Mul", b.op("LeakyRelu", b.op("Sub", left, right), alpha=2), scale))
    assert run(b.build(), {"x": floats([5, 1], [1, 2])}, device)["y"].tolist() == [[40], [-20]]


def test_other_domains_and_function_bodies_work_too(b, x):
    binary = b.node("Binarizer", [x], {"threshold": 1}, domain="ai.onnx.ml", opset=1).output
    b.output("y", b.op("Add", binary, b.op("Constant", value_float=2.0)))
    window = b.op("HannWindow", np.int64(4), name="window")
    b.output("w", b.op("Neg", window))
    outputs = run(b.build(), {"x": floats(0.5, 3)})
    assert outputs["y"].tolist() == [2, 3]
    np.testing.assert_allclose(outputs["w"], [0, -0.5, -1, -0.5], atol=1e-6)


@pytest.mark.parametrize("optimisation", [0, 1])
def test_reads_and_assignments_happen_as_written(b, x, optimisation, device):
    v = b.variable("v", floats(1, 2))
    old = b.snapshot(v)
    before = b.op("Neg", v)
    b.output("start", v)
    b.assign(v, x)
    between = b.op("Neg", v)
    same = b.assign(v, b.op("Add", v, old))
    for name, value in {"old": old, "before": before, "between": between, "end": same}.items():
        b.output(name, value)
    with gerund.Session(device) as session:
        session.add_graph(0, b.build(), optimisation=optimisation)
        for start in (floats(1, 2), floats(11, 22)):
            outputs = session.run_graph(0, {"x": floats(10, 20)})
            assert {name: array.tolist() for name, array in outputs.items()} == {
                "start": start.tolist(),
                "old": start.tolist(),
                "before": (-start).tolist(),
                "between": [-10, -20],
                "end": (start + floats(10, 20)).tolist(),
            }


def test_a_snapshot_goes_if_its_last_use_precedes_the_assignment(b, x):
    v = b.variable("v", floats(1, 2))
    b.assign(v, b.op("Add", b.snapshot(v), x))
    assert types(after_pass(b.build(), "snapshot")) == ["Variable", "Add", "Assign"]


def test_a_snapshot_stays_if_it_is_used_after_the_assignment(b, x):
    v = b.variable("v", floats(1, 2))
    old = b.snapshot(v)
    b.assign(v, x)
    b.output("y", b.op("Add", old, v))
    assert "Snapshot" in types(compile_model(b.build()).graph)


def test_no_pass_moves_a_read_past_an_assignment(b):
    v = b.variable("v", floats([1, 2], [3, 4]))
    turned, wide, flat = b.op("Transpose", v), b.op("Cast", v, to=11), b.op("Flatten", v, axis=0)
    b.assign(v, np.zeros((2, 2), np.float32))
    b.output("turned", b.op("Transpose", turned))
    b.output("wide", b.op("Cast", wide, to=1))
    b.output("flat", b.op("Reshape", flat, ints(2, 2)))
    assert [y.tolist() for y in run(b.build(), {}).values()] == [[[1, 2], [3, 4]]] * 3


def test_equal_reads_merge_only_between_assignments(b, x):
    v = b.variable("v", floats(1, 2))
    first, second = b.op("Neg", v, name="first"), b.op("Neg", v)
    b.assign(v, x, name="assign")
    b.output("y", b.op("Sum", first, second, b.op("Neg", v, name="third")))
    graph = after_pass(b.build(), "common_subexpressions")
    assert types(graph).count("Neg") == 2
    assert (waits_for(graph, "assign"), waits_for(graph, "third")) == (["first"], ["assign"])


def test_removing_a_node_keeps_the_orderings_through_it(b, x):
    early, source = b.op("Exp", x, name="early"), b.op("Neg", x, name="source")
    middle = b.op("Identity", source, after=[early])
    for value in (
        early,
        b.op("Abs", middle, name="reader"),
        b.op("Sin", x, name="late", after=[middle]),
    ):
        b.output(value.name, value)
    graph = after_pass(b.build(), "snapshot")
    assert waits_for(graph, "reader") == ["early"]
    assert waits_for(graph, "late") == ["early", "source"]


def test_the_control_edges_of_a_removed_axis_move_on(b, x):
    early = b.op("Exp", x, name="early")
    axes = b.op("Neg", ints(0), after=[early])
    b.output("y", b.op("ExpandDims", x, axes, name="expand"))
    b.output("early", early)
    graph = after_pass(b.build(), "dimension_adjust")
    assert types(graph) == ["Exp", "Reshape"]
    assert waits_for(graph, "expand") == ["early"]


@pytest.mark.parametrize("optimisation", [0, 1])
def test_control_edges_may_touch_a_variable(b, x, optimisation, device):
    v, early = b.variable("v", floats(1, 2)), b.op("Exp", x)
    b.control_edge(early, v)
    b.output("y", b.op("Add", b.op("Neg", x, after=[v]), b.snapshot(v)))
    assert run(b.build(), {"x": floats(5, 5)}, device, optimisation)["y"].tolist() == [-4, -3]


def test_a_framework_op_counts_as_its_original_type(b, x):
    held = b.framework_op("PreventGradient", b.framework_op("StopGradient", x))
    b.output("y", b.framework_op("Softmax", held, axis=0, cut_info=[[1], [0]]))
    plain = compile_model(b.build(), optimisation=0).graph
    assert types(plain) == ["StopGradient", "PreventGradient", "Softmax"]
    (softmax,) = after_pass(b.build(), "snapshot").nodes()
    assert softmax.attrs == {"axis": 0, "cut_info": [[1], [0]]}


def test_a_framework_op_needs_its_type(b, x):
    b.output("y", b.op("FrameworkOp", x, name="foreign"))
    assert "'foreign' lacks its original_type" in refusal(compile_model, b.build())


def test_unknown_types_are_listed_when_compiling(b, x):
    b.output("y", b.op("Frob", b.framework_op("Mystery", x)))
    assert refusal(compile_model, b.build()).endswith("unsupported operators: Frob, Mystery")


def test_a_cycle_of_control_edges_is_refused(b, x):
    first = b.op("Neg", x)
    b.control_edge(b.op("Abs", first), first)
    assert "has a cycle" in refusal(b.build)


def test_misuse_is_refused_at_once(b, x):
    foreign = GraphBuilder().input("other", np.float32, [2])
    b.variable("v", floats(1))
    assert "neither a value of this builder" in refusal(b.op, "Neg", foreign)
    assert "neither a value of this builder" in refusal(b.op, "Add", x, 1.0)
    assert "'x' is empty or already used" in refusal(b.op, "Neg", x, name="x")
    assert "'v' is already declared" in refusal(b.variable, "v", floats(2))
    assert "must be a variable" in refusal(b.assign, x, x)
    assert "needs a node" in refusal(b.op, "Neg", x, after=[x])
    assert "attribute 'a' cannot be" in refusal(b.op, "Neg", x, a={})
    assert "is not supported" in refusal(b.constant, np.zeros(1, "datetime64[s]"))


def test_compiling_changes_neither_the_graph_nor_the_arrays(b, x):
    weights = floats(1, 2)
    b.output("y", b.op("Add", b.snapshot(x), weights))
    graph = b.build()
    weights[:] = 0
    assert run(graph, {"x": floats(1, 1)})["y"].tolist() == [2, 3]
    assert types(graph) == ["Snapshot", "Add"]
