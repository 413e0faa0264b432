import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.compiler.passes import PIPELINE
from gerund.graph import GraphBuilder
from gerund.graph.pass_driver import MOST_ROUNDS, Pass, run_passes
from gerund.graph.text import format_graph
from tests.compiler.support import floats, parse, refusal, run, types

MODEL = parse("""g (float[n] x) => (float[n] y) <float k = {2}> {
    a = Identity(x)  kk = Mul(k, k)  b = Mul(a, kk)  c = Mul(x, kk)  dead = Exp(b)
    y = Add(b, c) }""")


def test_each_pass_is_reported_and_written(tmp_path):
    reports, stages = [], []
    compile_model(
        MODEL, on_pass=lambda r, _: reports.append(r), dump_dir=tmp_path, progress=stages.append
    )
    assert [(r.name, r.rewrites, r.nodes_before, r.nodes_after) for r in reports if r.rewrites] == [
        ("snapshot", 1, 6, 5),
        ("constant_folding", 1, 5, 4),
        ("dead_code", 1, 4, 3),
        ("common_subexpressions", 1, 3, 2),
    ]
    assert stages[0] == "Importing the model"
    assert "Identity" in (tmp_path / "00-import.txt").read_text()
    number = [report.name for report in reports].index("common_subexpressions") + 1
    assert (tmp_path / f"{number:02}-common_subexpressions.txt").read_text().splitlines() == [
        "graph g",
        "  input x: float32[n] (also a)",
        "  constant kk: float32[] = 4.0",
        "  b: float32[n] (also c) = Mul(x, kk)  # Mul_b",
        "  y: float32[n] = Add(b, b)  # Add_y",
        "  output y = y",
    ]


@pytest.mark.parametrize("limit", range(6))
def test_stopping_after_any_rewrite_leaves_a_correct_model(limit):
    compiled = compile_model(MODEL, max_rewrites=limit)
    assert len(compiled.graph) == max(6 - limit, 2)
    assert run(compiled, {"x": floats(1, 2)})["y"].tolist() == [8, 16]


def test_level_zero_runs_no_pass():
    compiled = compile_model(MODEL, optimisation=0)
    assert format_graph(compiled.graph) == format_graph(compiled.source)


def test_a_failing_pass_is_named_with_its_node():
    broken = Pass("broken", lambda rewriter: lambda node: node.attrs["absent"])
    message = refusal(list, run_passes(compile_model(MODEL).graph, [broken]))
    assert message == "internal: the pass broken failed at Mul 'Mul_b': KeyError('absent')"


def test_a_pass_that_never_settles_is_cut_off():
    restless = Pass("restless", lambda rewriter: lambda node: True)
    assert len(list(run_passes(compile_model(MODEL).graph, [restless]))) == MOST_ROUNDS


def test_passes_leave_an_unknown_framework_op_alone():
    builder = GraphBuilder()
    x = builder.input("x", np.float32, [2])
    for _ in range(2):
        builder.framework_op("Mystery", builder.framework_op("Snapshot", x))
    builder.output("y", x)
    graph = builder.build()
    list(run_passes(graph, PIPELINE))
    assert types(graph) == ["FrameworkOp"] * 2
    assert [node.attrs["original_type"] for node in graph.nodes()] == ["Mystery"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimisation": 3}, "optimisation is 0 or 1, not 3"),
        ({"max_rewrites": -1}, "cannot stop after -1 rewrites"),
        ({"shapes": [{"z": [1]}]}, "a shape is given for 'z', but the inputs are 'x'"),
        ({"shapes": [{"x": [1, 2]}]}, "input 'x' is [n]; got [1, 2]"),
    ],
)
def test_bad_options(options, message):
    assert refusal(compile_model, MODEL, **options) == f"invalid_argument: {message}"


def test_names_cannot_break_out_of_their_line():
    builder = GraphBuilder()
    builder.output("y", builder.input("a\nb\x1b[2J", np.float32, [1]))
    assert all(line.isprintable() for line in format_graph(builder.build()).split("\n"))
    assert format_graph(builder.build()).count("\n") == 3
