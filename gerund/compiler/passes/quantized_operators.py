"""Spells out integer operators in the forms that lowering fuses and drivers have kernels for."""

from functools import partial

import numpy as np

from gerund.compiler.passes.matching import add_before, kind
from gerund.graph import Node, Value
from gerund.graph.dtypes import FLOAT32, INT64, ONNX_NUMBERS
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter
from gerund.ops.core.operator import dtype_of
from gerund.ops.quantization import BYTES

SPELLED_OUT = frozenset({"ConvInteger", "MaxPool", "QLinearConv", "QLinearMatMul"})


class _Speller:
    def __init__(self, rewriter: Rewriter, node: Node) -> None:
        self._rewriter, self._node = rewriter, node
        self._add = partial(add_before, rewriter, node)

    def linear_product(self) -> None:
        a, a_scale, a_zero, b, b_scale, b_zero = self._node.inputs[:6]
        sums = self._reals(self._add("MatMulInteger", a, b, a_zero, b_zero))
        self._requantize(sums, self._add("Mul", a_scale, b_scale))

    def linear_conv(self) -> None:
        node, add = self._node, self._add
        x, x_scale, x_zero, weights, w_scale, w_zero = map(node.input, range(6))
        # Either may be a single number while the other has one for each filter.
        both = add("Shape", add("Add", w_scale, self._reals(w_zero)))
        scales, zeros = (add("Expand", value, both) for value in (w_scale, w_zero))
        inputs = [
            add("DequantizeLinear", x, x_scale, x_zero),
            add("DequantizeLinear", weights, scales, zeros, axis=0),
        ]
        if bias := node.optional_input(8):
            inputs.append(add("DequantizeLinear", bias, add("Mul", x_scale, scales), axis=0))
        reals = add("Conv", *inputs, **node.attrs)
        self._rewriter.replace(node, "QuantizeLinear", [reals, *node.inputs[6:8]])

    def integer_conv(self, cast: Node) -> None:
        node = self._node
        inputs = [self._centred(node.input(i), node.optional_input(i + 2)) for i in (0, 1)]
        self._rewriter.replace(cast, "Conv", inputs, **node.attrs)
        self._rewriter.remove(node)

    def byte_pool(self) -> None:
        node = self._node
        one = self._rewriter.graph.new_constant("one", np.ones((), FLOAT32))
        zero = self._rewriter.graph.new_constant("zero", np.zeros((), dtype_of(node)))
        reals = self._add("DequantizeLinear", node.input(0), one, zero)
        peaks = self._add("MaxPool", reals, **node.attrs)
        self._rewriter.replace(node, "QuantizeLinear", [peaks, one, zero])

    def _reals(self, x: Value) -> Value:
        return self._add("Cast", x, to=ONNX_NUMBERS[FLOAT32])

    def _leading(self, x: Value, rank: int) -> Value:
        """A number or vector, as the first of `rank` axes."""
        shape = np.array([-1, *[1] * (rank - 1)] if x.rank else [], INT64)
        return self._add("Reshape", x, self._rewriter.graph.new_constant("shape", shape))

    def _centred(self, x: Value, zero: Value | None) -> Value:
        if zero is None:
            return self._reals(x)
        return self._add("Sub", self._reals(x), self._leading(self._reals(zero), x.rank or 0))

    def _requantize(self, sums: Value, gain: Value) -> None:
        steps = self._add("Mul", sums, self._add("Div", gain, self._node.input(6)))
        one = self._rewriter.graph.new_constant("one", np.ones((), FLOAT32))
        self._rewriter.replace(self._node, "QuantizeLinear", [steps, one, self._node.input(7)])


def _spell_out(rewriter: Rewriter, node: Node) -> bool:
    if kind(node) not in SPELLED_OUT:
        return False
    given = [value for value in node.inputs if value]
    if given[0].dtype not in BYTES or any(node.outputs[1:]) or not node.output.shape:
        return False
    if any(map(rewriter.assigns_to, given)):
        return False
    speller = _Speller(rewriter, node)
    if kind(node) == "MaxPool":
        speller.byte_pool()
    elif kind(node) == "ConvInteger" and (cast := _cast_to_float(rewriter, node.output)):
        speller.integer_conv(cast)
    elif kind(node) == "QLinearConv" and _has_plain_scales(node):
        speller.linear_conv()
    elif kind(node) == "QLinearMatMul" and _has_plain_scales(node):
        speller.linear_product()
    else:
        return False
    return True


def _cast_to_float(rewriter: Rewriter, sums: Value) -> Node | None:
    """float32 rounds sums past 2**24, which is harmless only if they become floats anyway."""
    if len(sums.consumers) != 1 or rewriter.graph.is_output(sums):
        return None
    (user,) = sums.consumers
    return user if kind(user) == "Cast" and user.output.dtype == FLOAT32 else None


def _has_plain_scales(node: Node) -> bool:
    return (
        all(dtype_of(node, index) in BYTES for index in (3, 7))
        and all(dtype_of(node, index) == FLOAT32 for index in (1, 4, 6))
        and all(node.input(index).shape in ((), (1,)) for index in (1, 6, 7))
    )


QUANTIZED_OPERATORS = Pass("quantized_operators", lambda rewriter: partial(_spell_out, rewriter))
