import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.lower.cut.rows import check_rows_independent
from tests.compiler.support import assert_matches_onnxruntime, parse, refusal, run
from tests.runtime.support import floats

CONSTANTS = """int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 back = {-1},
    int64[1] v0 = {0}, int64[1] v1 = {1}, int64[1] last = {-1}"""
NUMBERS = """s = Shape(x)  b = Gather(s, i0)  n = Gather(s, i1)  row = Range(i0, b, i1)
    matrix = ReduceSum<keepdims = 0>(x, last)  best = ArgMax<axis = 1, keepdims = 0>(matrix)"""


def mask(rows="Range(i0, b, i1)", columns="Range(i0, n, i1)"):
    return f"r = {rows}  c = {columns}  rows = Unsqueeze(r, v1)  columns = Unsqueeze(c, v0)"


# The TorchScript exporter flattens; the dynamo exporter stacks pairs of indices.
FLAT = "f = Flatten<axis = 2>(matrix)  o = Mul(rows, n)  i = Add(columns, o)  y = Gather(f, i)"
PAIRS = """t = Shape(matrix)  e = Expand(rows, t)  g = Expand(columns, t)
    p = Unsqueeze(e, last)  q = Unsqueeze(g, last)  i = Concat<axis = -1>(p, q)
    y = GatherND(matrix, i)"""
FLAT_TOKEN = "f = Flatten<axis = 2>(x)  o = Mul(row, n)  i = Add(pick, o)  y = Gather(f, i)"
PAIRED_TOKEN = """p = Unsqueeze(row, last)  q = Unsqueeze(pick, last)
    i = Concat<axis = -1>(p, q)  y = GatherND(x, i)"""


def model(body):
    parsed = parse(f"g (float[b,n,3] x) => (float[] y) <{CONSTANTS}> {{ {NUMBERS} {body} }}")
    parsed.graph.output[0].type.tensor_type.ClearField("shape")
    return parsed


def compared(body):
    feeds = [{"x": floats(*shape)} for shape in ((1, 1, 3), (1, 4, 3), (3, 3, 3), (4, 5, 3))]
    return assert_matches_onnxruntime(model(body), *feeds).graph


@pytest.mark.parametrize(
    "body",
    [
        f"{mask()} {FLAT}",
        f"{mask()} {PAIRS}",
        f"m = Sub(i0, n)  {mask(columns='Range(m, i0, i1)')} {PAIRS}",
        f"pick = Identity(best) {FLAT_TOKEN}",
        f"pick = Sub(best, i1) {PAIRED_TOKEN}",
    ],
    ids=lambda _: "",
)
def test_indexing_by_row_number_can_be_batched(body):
    check_rows_independent(compared(body))


@pytest.mark.parametrize(
    "body",
    [
        f"m = Sub(b, i1)  {mask(rows='Range(m, back, back)')} {FLAT}",
        f"m = Sub(b, i1)  {mask(rows='Range(m, back, back)')} {PAIRS}",
        f"{mask(columns='Range(back, n, i1)')} {FLAT}",
        f"{mask()} {FLAT.replace('Mul(rows, n)', 'Mul(rows, i1)')}",
        f"pick = Sub(best, i1) {FLAT_TOKEN}",
    ],
    ids=lambda _: "",
)
def test_indexing_that_may_leave_its_row_is_kept(body):
    graph = compared(body)
    with pytest.raises(GerundError, match="Range"):
        check_rows_independent(graph)


@pytest.mark.parametrize("optimisation", [0, 1])
def test_a_column_past_the_width_still_fails(optimisation):
    source = model(f"m = Add(n, i1)  {mask(columns='Range(i0, m, i1)')} {FLAT}")
    inputs = {"x": np.ones((2, 4, 3), np.float32)}
    assert "outside the range" in refusal(run, source, inputs, optimisation=optimisation)
