import pytest

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.lower.cut.rows import check_rows_independent
from tests.devices.networks import CONVOLUTIONS, ENCODER
from tests.runtime.support import parse

WIDE = "(float[n,m] x) => (float[n,m] y)"
SIZES = "n = Shape<end=1>(x)  m = Shape<start=1>(x)"


def model(body, signature="(float[n,4] x) => (float[n,4] y)"):
    constants = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
        int64[2] rows = {-1,4}, float[1,3] table = {1,2,3}"""
    return parse(f"g {signature} <{constants}> {{ {body} }}")


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize(
    "network",
    [
        ENCODER,
        CONVOLUTIONS,
        model("s = Shape(x)  f = ConstantOfShape(s)  y = Add(x, f)"),
        model("f = Flatten<axis=2>(x)  r = Relu(f)  y = Reshape(r, rows)"),
        model("t = Transpose(x)  s = Softmax<axis=0>(t)  y = Transpose(s)"),
        model(f"{SIZES}  p = Slice(table, zero, m, one)  y = Add(x, p)", WIDE),
        model(f"{SIZES}  r = Concat<axis=0>(n, one)  t = Tile(table, r)  y = Add(x, t)", WIDE),
        model("y = Add(x, z)", "(float[n,4] x, float[?,4] z) => (float[n,4] y)"),
    ],
    ids=lambda _: "",
)
def test_independent_rows_are_proven(network, optimisation):
    check_rows_independent(compile_model(network, optimisation=optimisation).graph)


@pytest.mark.parametrize(
    ("network", "culprit"),
    [
        (model("[mix] y = Softmax<axis=0>(x)"), "Softmax 'mix'"),
        (model("[mix] m = ReduceSum(x, zero)  y = Sub(x, m)"), "ReduceSum 'mix'"),
        (model("[mix] f = Gather(x, zero)  y = Sub(x, f)"), "Gather 'mix'"),
        (model("t = Transpose(x)  [mix] g = MatMul(x, t)  y = MatMul(g, x)"), "MatMul 'mix'"),
        (model("t = Transpose(x)  [mix] y = Reshape(t, rows)"), "Reshape 'mix'"),
        (model("n = Size(x)  [mix] c = Cast<to=1>(n)  y = Div(x, c)"), "Cast 'mix'"),
        (
            model("[mix] q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)"),
            "DynamicQuantizeLinear 'mix'",
        ),
        *(
            (model(f"{SIZES}  {count}  [mix] c = Cast<to=1>(k)  y = Add(x, c)", WIDE), "Cast 'mix'")
            for count in (
                "k = Div(n, m)",
                "k = Div(two, n)",
                "a = Div(n, two)  b = Div(a, two)  d = Div(b, two)  k = Div(d, two)",
                "a = Sub(n, two)  k = Div(a, two)",
            )
        ),
        (
            model(
                f"""{SIZES}  k = Sub(n, one)  t = Concat<axis=0>(n, k)  [mix] e = Expand(x, t)
                y = ReduceSum(e, one)""",
                WIDE,
            ),
            "Expand 'mix'",
        ),
        (model("y = Neg(x)", "(float[1,4] x) => (float[1,4] y)"), "no free first axis"),
        (model("y = Neg(x)", "(float[n,n] x) => (float[n,n] y)"), "another axis too"),
        (model("y = Transpose(x)", "(float[n,4] x) => (float[4,n] y)"), "the output 'y'"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_what_mixes_rows_is_named(network, culprit):
    with pytest.raises(GerundError, match=culprit):
        check_rows_independent(compile_model(network).graph)
