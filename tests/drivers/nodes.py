"""Single nodes and sample data for the kernel tests."""

import numpy as np

from gerund.graph import Graph, Node, Value
from gerund.lower.expression import Elementwise
from gerund.lower.terms import build_expression, is_elementwise
from gerund.ops import evaluate
from gerund.ops.core.inference import infer_node
from tests.drivers.harness import run_node


def sample(shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iu":
        return rng.integers(0 if np.dtype(dtype).kind == "u" else -100, 100, shape).astype(dtype)
    numbers = rng.standard_normal(shape)
    return np.asarray(numbers > 0 if dtype == "bool" else numbers.astype(dtype))


def make_node(
    op_type, arrays, *, outputs=1, layouts=(), layout=None, constant=(), masked=False, **attrs
):
    """A typed node as lowering hands it over. `layouts` are the inputs', `layout` the outputs'."""
    inputs = [
        None if a is None else Value(f"x{i}", a.dtype, a.shape, a if i in constant else None)
        for i, a in enumerate(arrays)
    ]
    node = Node(op_type, "n", inputs, [Value(f"y{i}") for i in range(outputs)], attrs)
    Graph().add(node)
    infer_node(node)
    for value, order in zip(inputs, layouts, strict=False):
        value.layout = order
    for value in node.outputs:
        value.layout = layout
    for value in filter(None, (*inputs, *node.outputs)):
        value.masked = masked
    if is_elementwise(node):
        node.form = Elementwise(build_expression([node], list(inputs)))
    return node


def run_operator(op_type, *arrays, lanes=None, **options):
    """The native kernel's first output."""
    return run_node(make_node(op_type, arrays, **options), arrays, lanes=lanes)[0][0]


def assert_like_numpy(op_type, *arrays, lanes=None, tolerance=0.0, **options):
    """Compare with the operator's numpy kernel, which the ONNX node tests vouch for."""
    node = make_node(op_type, arrays, **options)
    found, _ = run_node(node, arrays, lanes=lanes)
    for ours, theirs in zip(found, evaluate(node, arrays), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, theirs, op_type)
        else:
            wide = ours.astype(np.float64), theirs.astype(np.float64)
            np.testing.assert_allclose(*wide, tolerance, tolerance, err_msg=op_type)


def integers(*numbers):
    return np.array(numbers, np.int64)
