"""The layers that hybrid decoders carry a state of fixed size through, in place of attention."""

from gerund.compiler.contrib.body import Body, Expansion, integers
from gerund.graph.dtypes import FLOAT32

# Each at the value that ONNX's operator of the same name has built in.
_CONVOLUTION_EXTENSIONS = (
    ("channels_last", 0),
    ("input_channel_offset", 0),
    ("input_channels", 0),
    ("ndim", 1),
    ("state_channels_last", -1),
    ("state_length", 0),
    ("state_update_capacity", 0),
    ("state_window", 0),
)


def _causal_conv(body: Body, x: str, weights: str, bias: str = "", past: str = "") -> list[str]:
    for name, usual in _CONVOLUTION_EXTENSIONS:
        body.refuse_if(body.attrs.get(name, usual) != usual, f"{name}={body.attrs.get(name)}")
    settings = body.only("activation", "dilation")
    return _standard(body, "CausalConvWithState", x, weights, bias, past, **settings)


def _linear_attention(body: Body, query: str, key: str, value: str, *rest: str) -> list[str]:
    body.refuse_if(body.attrs.get("state_window"), "state_window")
    heads, shared = body.required("q_num_heads"), body.required("kv_num_heads")
    body.refuse_if(heads < shared, "q_num_heads below kv_num_heads")
    settings = body.only("q_num_heads", "kv_num_heads", "scale", "update_rule")
    return _standard(body, "LinearAttention", query, key, value, *rest, **settings)


def _standard(body: Body, op_type: str, *inputs: str, **settings: object) -> list[str]:
    result, state = body.node(op_type, 2, *inputs, **settings)
    # That operator is inlined in turn, so another node has to bear the call's name and type.
    return [body.op("Identity", result), state]


def _gates(body: Body, a: str, shift: str, factor: str, b: str = "") -> list[str]:
    rate = body.op("Softplus", body.op("Add", body.cast(a, FLOAT32), shift))
    return [body.cast(body.op("Mul", rate, factor), body.dtype(a)), b and body.op("Sigmoid", b)]


def _gated_norm(body: Body, x: str, scale: str, gate: str) -> str:
    activation = body.attrs.get("activation", b"silu").decode()
    body.refuse_if(activation not in ("silu", "swish", "sigmoid"), f"the activation {activation!r}")
    leading = [0] * (body.rank(x) - 1)
    grouped = body.op("Concat", integers(*leading, -1), body.op("Shape", scale), axis=0)
    normed = body.op(
        "RMSNormalization", body.op("Reshape", x, grouped), scale, **body.only("epsilon")
    )
    opened = body.op("Sigmoid", gate)
    if activation != "sigmoid":
        opened = body.op("Mul", gate, opened)
    return body.op("Mul", body.reshaped(normed, *leading, -1), opened)


EXPANSIONS: tuple[tuple[str, Expansion], ...] = (
    ("CausalConvWithState", _causal_conv),
    ("GatedRMSNorm", _gated_norm),
    ("LinearAttention", _linear_attention),
    ("LinearAttentionGate", _gates),
)
