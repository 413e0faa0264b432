"""What inference claims with unknown sizes must hold for the sizes that a run then has."""

import copy

import numpy as np
import onnx
import pytest

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.graph import Symbol
from gerund.ops import evaluate_graph, infer_types
from tests.ops.known_exceptions import find_excuse, needs_reference
from tests.ops.node_cases import CASES, as_arrays, with_constant_operands
from tests.ops.peer_calls import PEER_CALLS


def inferred(model):
    graph = compile_model(model, optimisation=0).graph
    return graph, infer_types(graph)


def check_claims(model, arrays):
    """Run with each input size n declared as the symbol `sn`."""
    model = copy.deepcopy(model)
    for info, array in zip(model.graph.input, arrays, strict=True):
        for dim, size in zip(info.type.tensor_type.shape.dim, array.shape, strict=True):
            dim.dim_param = f"s{size}"
    named = {f"s{size}": size for array in arrays for size in array.shape}
    graph, contents = inferred(model)
    opaque = {}

    def resolve(dim, actual):
        if not isinstance(dim, Symbol):
            return dim
        # An unknown size may be anything, but the same one everywhere.
        return opaque.setdefault(dim, actual) if repr(dim) == "?" else eval(repr(dim), named)

    def observe(node, inputs, outputs):
        for value, array in zip(node.outputs, outputs, strict=True):
            if value and node in graph and value.shape is not None:
                assert len(value.shape) == array.ndim, node
                assert tuple(map(resolve, value.shape, array.shape)) == array.shape, node
            if value in contents and contents[value].dtype == object:
                elements = array.ravel().tolist()
                assert list(map(resolve, contents[value].flat, elements)) == elements, node

    evaluate_graph(graph, arrays, observer=observe)


# ONNX's definition reads the sizes of the weights, which these cases give as an input.
NEEDS_FIXED_SIZES = "causal_conv_with_state"


def test_an_expansion_that_needs_fixed_sizes_says_so():
    case = CASES[f"{NEEDS_FIXED_SIZES}_swish_alias"]
    with pytest.raises(GerundError, match=r"CausalConvWithState.*sizes are fixed.*float32\[s"):
        check_claims(case.model, as_arrays(case.data_sets[0][0]))


def passing_cases():
    """All cases; only one for each operator or long expansion is part of the quick run."""
    by_kind = {}
    for name, case in CASES.items():
        if name.startswith(NEEDS_FIXED_SIZES) and "expanded" not in name:
            continue
        if not find_excuse(name, "emulator") and not needs_reference(name):
            kind = frozenset(node.op_type for node in case.model.graph.node)
            by_kind.setdefault(name.split("_")[0] if len(kind) > 6 else kind, []).append(name)
    return [
        pytest.param(name, marks=() if i == len(names) // 2 else pytest.mark.models)
        for names in by_kind.values()
        for i, name in enumerate(names)
    ]


@pytest.mark.parametrize("name", passing_cases())
def test_claims_hold_for_node_cases(name):
    for case in (CASES[name], with_constant_operands(CASES[name])):
        check_claims(case.model, as_arrays(case.data_sets[0][0]))


@pytest.mark.parametrize("single", PEER_CALLS, ids=str)
def test_claims_hold_for_rare_calls(single):
    check_claims(single.model(), single.inputs[:1])


def parsed(signature, body):
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    constants = (
        "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus = {-1}, "
        f"int64[1] end = {{{np.iinfo(np.int64).max}}}, int64 first = {{0}}, int64 second = {{1}}>"
    )
    return onnx.parser.parse_model(
        f"{header} g ({signature}) => (float[] y) {constants} {{{body}}}"
    )


@pytest.mark.parametrize(
    ("signature", "body", "shape"),
    [
        ("float[b,s,8] x", "t = Concat<axis=0>(zero, minus, two) y = Reshape(x, t)", "b, 4*s, 2"),
        ("float[b,1] x, float[1,s] z", "y = Add(x, z)", "b, s"),
        ("float[b,s] x, float[3,t] z", "y = Add(x, z)", "3, ?"),
        ("float[b,s] x", "y = Slice(x, zero, end, one)", "b, s"),
        ("float[b,s] x", "y = Slice(x, one, end, one)", "b, ?"),
        ("float[b,s] x, float[b,p] z", "y = Concat<axis=1>(x, z)", "b, s+p"),
        ("float[b,2,s] x, float[3,2,5] w", "y = Conv<pads=[2,2]>(x, w)", "b, 3, s"),
        ("float[b,2,s] x, float[2,3,4] w", "y = ConvTranspose<strides=[2]>(x, w)", "b, 3, 2*s+2"),
        ("float[b,s] x, int64[2] t", "y = Reshape(x, t)", "?, ?"),
        (
            "float[b,s] x",
            "d = Shape(x) n = Gather(d, second) r = Range(first, n, second) y = Cast<to=1>(r)",
            "s",
        ),
        (
            "float[b,s] x, float[1,4] z",
            "d = Shape<end=1>(x) t = Concat<axis=0>(d, minus) e = Equal(t, minus) "
            "w = Where(e, one, t) y = Expand(z, w)",
            "b, 4",
        ),
    ],
)
def test_provable_sizes_are_kept(signature, body, shape):
    graph, _ = inferred(parsed(signature, body))
    assert ", ".join(map(str, graph.outputs["y"].shape)) == shape
