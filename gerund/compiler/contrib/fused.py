"""Fusions that ONNX Runtime's optimiser saves. Lowering fuses their parts again."""

from gerund.compiler.contrib.body import Body, Expansion

_ACTIVATIONS = frozenset({
    "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus",
    "Softsign", "Tanh", "ThresholdedRelu",
})  # fmt: skip
_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def _gelu(body: Body, x: str, bias: str = "") -> str:
    return body.op("Gelu", body.plus(x, bias))


def _fast_gelu(body: Body, x: str, bias: str = "") -> str:
    return body.op("Gelu", body.plus(x, bias), approximate="tanh")


def _quick_gelu(body: Body, x: str) -> str:
    return body.op("Mul", x, body.op("Sigmoid", body.times(x, body.attrs.get("alpha", 1.702), x)))


def _scaled_silu(body: Body, x: str, scale: str = "") -> str:
    if scale:
        scaled = body.op("Mul", x, body.op("CastLike", scale, x))
    else:
        scaled = body.times(x, body.attrs.get("alpha", 1.0), x)
    return body.op("Mul", scaled, body.op("Sigmoid", scaled))


def _gated_add(body: Body, x: str, y: str, gate: str, gate_weight: str = "") -> str:
    body.refuse_if(gate_weight, "gate_weight")
    return body.op("Add", x, body.op("Mul", y, gate))


def _factor(body: Body, x: str, side: str) -> str:
    turned, batch_turned = (body.attrs.get(flag + side) for flag in ("trans", "transBatch"))
    if not (turned or batch_turned) or body.rank(x) == 1:
        return x
    axes = list(range(body.rank(x)))
    *batch, rows, columns = [*axes[1:-1], 0, axes[-1]] if batch_turned else axes
    return body.op("Transpose", x, perm=batch + ([columns, rows] if turned else [rows, columns]))


def _product(body: Body, a: str, b: str) -> str:
    product = body.op("MatMul", _factor(body, a, "A"), _factor(body, b, "B"))
    return body.times(product, body.attrs.get("alpha", 1.0), a)


def _activated(body: Body, x: str, like: str, parameters: dict[str, float]) -> str:
    name = body.attrs.get("activation", b"").decode()
    if name == "Clip":
        return body.op(name, x, *(body.number(p, like) for p in parameters.values()))
    body.refuse_if(name and name not in _ACTIVATIONS, f"the activation {name!r}")
    return body.op(name, x, **parameters) if name else x


def _gemm(body: Body, a: str, b: str, c: str = "") -> str:
    product = body.op("Gemm", a, b, c, **body.only("alpha", "beta", "transA", "transB"))
    given = body.only("activation_alpha", "activation_beta", "activation_gamma")
    return _activated(body, product, a, {k.removeprefix("activation_"): given[k] for k in given})


def _conv(body: Body, x: str, weights: str, bias: str = "", residual: str = "") -> str:
    total = body.plus(body.op("Conv", x, weights, bias, **body.only(*_WINDOW)), residual)
    parameters = zip(("alpha", "beta"), body.attrs.get("activation_params", ()), strict=False)
    return _activated(body, total, x, dict(parameters))


def simplified_layer_norm(body: Body, x: str, scale: str) -> str:
    return body.op("RMSNormalization", x, scale, **body.only("axis", "epsilon"))


def _skip_layer_norm(
    body: Body, x: str, skip: str, scale: str, shift: str = "", bias: str = ""
) -> list[str]:
    total, epsilon = body.op("Add", body.plus(x, bias), skip), body.attrs.get("epsilon", 1e-12)
    return [body.op("LayerNormalization", total, scale, shift, epsilon=epsilon), "", "", total]


def _skip_rms_norm(body: Body, x: str, skip: str, scale: str, bias: str = "") -> list[str]:
    total, epsilon = body.op("Add", body.plus(x, bias), skip), body.attrs.get("epsilon", 1e-12)
    return [body.op("RMSNormalization", total, scale, epsilon=epsilon), "", "", total]


EXPANSIONS: tuple[tuple[str, Expansion], ...] = (
    ("BiasGelu", _gelu),
    ("FastGelu", _fast_gelu),
    ("FusedConv", _conv),
    ("FusedGemm", _gemm),
    ("FusedMatMul", _product),
    ("GatedAdd", _gated_add),
    ("Gelu", _gelu),
    ("QuickGelu", _quick_gelu),
    ("ScaledSiLU", _scaled_silu),
    ("SkipLayerNormalization", _skip_layer_norm),
    ("SkipSimplifiedLayerNormalization", _skip_rms_norm),
    ("TransposeMatMul", _product),
)
