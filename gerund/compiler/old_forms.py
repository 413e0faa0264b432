"""Calls that mean something else in an early opset, spelled in today's operators."""

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import TypeAlias

import numpy as np
import onnx
from onnx import helper

from gerund.compiler.contrib.body import Body, integers
from gerund.graph import Value
from gerund.graph.dtypes import INT64

# (body, the call) -> the name of each output, or None if the call means today what it did then
_Upgrade: TypeAlias = Callable[[Body, onnx.NodeProto], str | list[str] | None]


def _aligned(body: Body, small: str, large: str, axis: int) -> str:
    """With axes added after its own, so that its first lies along that axis of `large`."""
    rank, own = body.rank(large), body.rank(small)
    trailing = range(own, rank - (axis + rank if axis < 0 else axis))
    return body.unsqueezed(small, *trailing) if trailing else small


def _binary(body: Body, call: onnx.NodeProto) -> str | None:
    if "axis" not in body.attrs:
        return None
    a, b = body.arguments
    b = _aligned(body, b, a, body.attrs["axis"]) if body.attrs.get("broadcast") else b
    return body.op(call.op_type, a, b)


def _prelu(body: Body, call: onnx.NodeProto) -> str:
    """A vector of slopes has one for each channel."""
    x, slope = body.arguments
    return body.op("PRelu", x, _aligned(body, slope, x, 1) if body.rank(slope) == 1 else slope)


def _batch_norm(body: Body, call: onnx.NodeProto) -> str | None:
    """With `spatial=0` each element has statistics of its own, unless they are mere vectors."""
    x, scale, bias, mean, variance = body.arguments
    if body.attrs.get("spatial", 1) or body.value(scale).rank == 1:
        return None
    epsilon = body.number(body.attrs.get("epsilon", 1e-5), variance)
    gain = body.op("Div", scale, body.op("Sqrt", body.op("Add", variance, epsilon)))
    return body.op("Add", body.op("Mul", body.op("Sub", x, mean), gain), bias)


def _cast(body: Body, call: onnx.NodeProto) -> str:
    number = onnx.TensorProto.DataType.Value(body.required("to").decode())
    return body.op("Cast", *body.arguments, to=number)


def _concat(body: Body, call: onnx.NodeProto) -> str | None:
    return None if "axis" in body.attrs else body.op("Concat", *body.arguments, axis=1)


def _pad(body: Body, call: onnx.NodeProto) -> str:
    (x,) = body.arguments
    fill = body.number(body.attrs.get("value", 0), x)
    return body.op("Pad", x, integers(*body.required("paddings")), fill, **body.only("mode"))


def _reshape(body: Body, call: onnx.NodeProto) -> str:
    (x,) = body.arguments
    return body.reshaped(x, *body.required("shape"))


def _split(body: Body, call: onnx.NodeProto) -> list[str] | None:
    x, *sizes = filter(None, body.arguments)
    if not sizes:
        return None
    return body.node("Split", len(call.output), x, body.cast(sizes[0], INT64), **body.only("axis"))


def _tile(body: Body, call: onnx.NodeProto) -> str:
    x, count, axis = body.arguments
    count, axis = (body.reshaped(body.cast(given, INT64), 1) for given in (count, axis))
    return body.op("Tile", x, body.op("ScatterElements", np.ones(body.rank(x), INT64), axis, count))


def _upsample(body: Body, call: onnx.NodeProto) -> str:
    scales = np.array([1, 1, body.required("height_scale"), body.required("width_scale")], "f4")
    mode = body.attrs.get("mode", b"nearest").removeprefix(b"bi")
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return body.op("Resize", *body.arguments, "", scales, mode=mode, **settings)


def _scan(body: Body, call: onnx.NodeProto) -> list[str]:
    """Every tensor has a batch axis, so one Scan goes over the samples and another through each."""
    lengths, *tensors = body.arguments
    body.refuse_if(lengths, "sequence_lens")
    sample = [f"{name}_of_sample" for name in tensors]
    results = [f"result{index}_of_sample" for index in range(len(call.output))]
    settings = body.only("body", "num_scan_inputs")
    if "directions" in body.attrs:
        settings["scan_input_directions"] = body.attrs["directions"]
    each = helper.make_graph(
        [helper.make_node("Scan", sample, results, **settings)],
        "sample",
        list(map(helper.make_empty_tensor_value_info, sample)),
        list(map(helper.make_empty_tensor_value_info, results)),
    )
    return body.node("Scan", len(results), *tensors, body=each, num_scan_inputs=len(tensors))


_BINARY = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
# By operator: the first opset with today's meaning, and the upgrade for those before it.
_UPGRADES: MappingProxyType[str, tuple[int, _Upgrade]] = MappingProxyType(
    {
        **dict.fromkeys(_BINARY, (7, _binary)),
        "BatchNormalization": (9, _batch_norm),
        "Cast": (6, _cast),
        "Concat": (4, _concat),
        "Pad": (2, _pad),
        "PRelu": (7, _prelu),
        "Reshape": (5, _reshape),
        "Scan": (9, _scan),
        "Split": (2, _split),
        "Tile": (6, _tile),
        "Upsample": (7, _upsample),
    }
)


def upgraded(
    call: onnx.NodeProto, opset: int, inputs: Sequence[Value | None]
) -> onnx.FunctionProto | None:
    """The function that computes a call of a standard operator, if it has one of the old forms."""
    if call.op_type not in _UPGRADES or opset >= _UPGRADES[call.op_type][0]:
        return None
    body = Body(call, inputs)
    if (results := _UPGRADES[call.op_type][1](body, call)) is None:
        return None
    function = body.function(results)
    if call.op_type == "Scan":
        # The operators of its body keep their meaning, which opset 9 did not change.
        function.opset_import[0].version = 9
    return function
