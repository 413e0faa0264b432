"""Conversion to 8 bits: weights with a scale for each channel, and activations as they come."""

import math
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import onnx

from gerund.compiler.schemas import standard_domain
from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT32
from gerund.tuning.editing import Rewrite, Source, attributes_of
from gerund.tuning.scheme import Candidate, Rounding

# The first with DynamicQuantizeLinear.
_OLDEST_OPSET = 11
# Weights are stored unsigned, around this. On x86 without VNNI, ONNX Runtime multiplies signed
# weights with an instruction that saturates.
_ZERO_POINT = 128
# A table with shorter rows gains little, as each row needs a scale.
_SHORTEST_ROW = 16


class Int8:
    largest = math.inf

    def __init__(self, source: Source) -> None:
        if source.opset < _OLDEST_OPSET:
            message = f"int8 needs opset {_OLDEST_OPSET} or later, and the model has {source.opset}"
            raise GerundError(Code.UNSUPPORTED, message)
        self._source = source
        found = (self._candidate(position, node) for position, node in enumerate(source.nodes))
        self.candidates: Sequence[Candidate] = list(filter(None, found))

    def convert(self, chosen: Collection[Candidate]) -> onnx.ModelProto:
        writer = _Writer(self._source)
        converted = {candidate.position for candidate in chosen}
        for position, node in enumerate(self._source.nodes):
            if position not in converted:
                writer.rewrite.keep(node)
            elif node.op_type == "Gather":
                writer.lookup(node)
            else:
                writer.product(node)
        return writer.rewrite.finish()

    def _candidate(self, position: int, node: onnx.NodeProto) -> Candidate | None:
        kind, constants = node.op_type, self._source.constants
        if standard_domain(node.domain) or kind not in ("MatMul", "Gemm", "Conv", "Gather"):
            return None
        name, other = node.input[:2] if kind == "Gather" else node.input[1::-1]
        weights, attributes = constants.get(name), attributes_of(node)
        if weights is None or weights.dtype != FLOAT32 or other in constants or not weights.size:
            return None
        if (kind != "Conv" and weights.ndim != 2) or not np.isfinite(weights).all():
            return None
        if kind == "Gather" and (attributes.get("axis", 0) or weights.shape[1] < _SHORTEST_ROW):
            return None
        scaled = attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1
        computed_bias = kind == "Conv" and _bias(node) and _bias(node) not in constants
        if attributes.get("transA") or scaled or computed_bias:
            return None
        operands: dict[str, Rounding] = {name: partial(_rounded_weights, axis=_channel_axis(node))}
        if kind != "Gather":
            operands[other] = _rounded_activations
        return Candidate(position, node, operands, {}, weights.nbytes)


class _Writer:
    """Operators that read the same tensor share its quantised form."""

    def __init__(self, source: Source) -> None:
        self.rewrite, self._constants = Rewrite(source), source.constants
        self._activations: dict[str, list[str]] = {}
        self._weights: dict[tuple[str, str, int], list[str]] = {}

    def lookup(self, node: onnx.NodeProto) -> None:
        (table, indices), (output,) = node.input, node.output
        values, scales = self._stored(table, node)
        rows = self._step("Gather", [values, indices], f"{output}_int8")
        widened = self._step("Cast", [rows], f"{output}_unscaled", to=onnx.TensorProto.FLOAT)
        factors = self._step("Gather", [scales, indices], f"{output}_scale")
        self._last(node, "Mul", [widened, factors])

    def product(self, node: onnx.NodeProto) -> None:
        rewrite, (output,), bias = self.rewrite, node.output, _bias(node)
        values, scale, zero = self._quantised(node.input[0])
        weights, scales, weights_zero = self._stored(node.input[1], node)
        is_conv = node.op_type == "Conv"
        sums = self._step(
            "ConvInteger" if is_conv else "MatMulInteger",
            [values, weights, zero, weights_zero],
            f"{output}_int32",
            **(attributes_of(node) if is_conv else {}),
        )
        widened = self._step("Cast", [sums], f"{output}_unscaled", to=onnx.TensorProto.FLOAT)
        factors = self._step("Mul", [scale, scales], f"{output}_scale")
        if not bias:
            self._last(node, "Mul", [widened, factors])
            return
        if is_conv:
            shape = (-1,) + (1,) * (self._constants[node.input[1]].ndim - 2)
            bias = rewrite.constant(f"{bias}_by_channel", self._constants[bias].reshape(shape))
        self._last(node, "Add", [self._step("Mul", [widened, factors], f"{output}_scaled"), bias])

    def _quantised(self, name: str) -> list[str]:
        if name not in self._activations:
            parts = [self.rewrite.fresh_name(f"{name}_{p}") for p in ("uint8", "scale", "zero")]
            node_name = self.rewrite.fresh_name(f"{name}/DynamicQuantizeLinear")
            self.rewrite.keep(
                onnx.helper.make_node("DynamicQuantizeLinear", [name], parts, node_name)
            )
            self._activations[name] = parts
        return self._activations[name]

    def _stored(self, name: str, node: onnx.NodeProto) -> list[str]:
        """The weights and their scales as the node reads them, and a product's zero point."""
        kind, axis = node.op_type, _channel_axis(node)
        if (name, kind, axis) not in self._weights:
            values, scales = _quantise(self._constants[name], axis)
            unsigned = (values + _ZERO_POINT).astype(np.uint8)
            if kind == "Gather":
                parts = [values.astype(np.int8), scales]
            elif kind == "Conv":
                parts = [unsigned, scales[..., 0], np.array(_ZERO_POINT, np.uint8)]
            else:
                zeros = np.full(scales.size, _ZERO_POINT, np.uint8)
                parts = [unsigned if axis else unsigned.T, scales.ravel(), zeros]
            self._weights[name, kind, axis] = [
                self.rewrite.constant(f"{name}_{suffix}", part)
                for suffix, part in zip(("int8", "scale", "zero"), parts, strict=False)
            ]
        return self._weights[name, kind, axis]

    def _step(self, op_type: str, inputs: list[str], wanted: str, **attributes: object) -> str:
        return self.rewrite.add(op_type, inputs, self.rewrite.fresh_name(wanted), **attributes)

    def _last(self, node: onnx.NodeProto, op_type: str, inputs: list[str]) -> None:
        """It takes the original's name and metadata, since it makes the original's tensor."""
        last = self.rewrite.keep(node)
        last.op_type, last.input[:] = op_type, inputs
        last.ClearField("attribute")


def _bias(node: onnx.NodeProto) -> str:
    return node.input[2] if len(node.input) > 2 else ""


def _channel_axis(node: onnx.NodeProto) -> int:
    """The axis of the weights along which each index has a scale of its own."""
    is_plain_gemm = node.op_type == "Gemm" and not attributes_of(node).get("transB")
    return int(node.op_type == "MatMul" or is_plain_gemm)


def _quantise(weights: Array, axis: int) -> tuple[Array, Array]:
    """Whole numbers from -127 to 127, and scales that broadcast against them."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    scales = np.abs(weights).max(axis=others, keepdims=True) / np.float32(127)
    scales[scales < np.finfo(FLOAT32).tiny] = 1
    return np.rint(weights / scales), scales


def _rounded_weights(weights: Array, axis: int) -> Array:
    values, scales = _quantise(weights, axis)
    rounded: Array = values * scales
    return rounded


def _rounded_activations(array: Array) -> Array:
    """What DynamicQuantizeLinear keeps of them."""
    low, high = array.min(initial=0), array.max(initial=0)
    with np.errstate(all="ignore"):
        if not (scale := (high - low) / np.float32(255)):
            return array
        zero = np.rint(-low / scale)
        rounded: Array = np.clip(np.rint(array / scale), -zero, 255 - zero) * scale
    return rounded
