"""Spells out the ai.onnx.ml operators that drivers have no kernel for, in those that they have."""

from functools import partial
from types import MappingProxyType

import numpy as np

from gerund.compiler.passes.matching import add_before
from gerund.graph import Array, Node, Value
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT64, ONNX_NUMBERS, STRING
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter
from gerund.ops import infer_node
from gerund.ops.classical.attributes import DOMAIN, class_labels
from gerund.ops.classical.features import norm_of, scaling_of
from gerund.ops.classical.predictors import is_predictor
from gerund.ops.core.operator import dtype_of


class _Speller:
    """Each method says whether it replaced the node."""

    def __init__(self, rewriter: Rewriter, node: Node) -> None:
        self._rewriter, self._node, self._x = rewriter, node, node.input(0)
        self._add = partial(add_before, rewriter, node)

    def scaler(self) -> bool:
        offsets, scales = scaling_of(self._node)
        shape = self._x.shape or ()
        if len(shape) != 2 or not {len(offsets), len(scales)} <= {1, shape[1]}:
            return False
        dtype = FLOAT64 if self._x.dtype == FLOAT64 else FLOAT32
        x = self._x if self._x.dtype == dtype else self._reals()
        centred = self._add("Sub", x, self._constant(offsets.astype(dtype)))
        factors = self._constant(scales.astype(dtype))
        if dtype == FLOAT32:
            return self._finish("Mul", centred, factors)
        return self._finish("Cast", self._add("Mul", centred, factors), to=ONNX_NUMBERS[FLOAT32])

    def normalizer(self) -> bool:
        # ReduceMax would not pass over a NaN.
        if norm_of(self._node) == "MAX":
            return False
        rows, axis = self._reals(), self._constant(np.array([-1], INT64))
        size = self._add(f"Reduce{norm_of(self._node)}", rows, axis)
        zero, one = (self._constant(np.array(number, FLOAT32)) for number in (0, 1))
        divisor = self._add("Where", self._add("Equal", size, zero), one, size)
        return self._finish("Div", rows, divisor)

    def binarizer(self) -> bool:
        if dtype_of(self._node).kind != "f":
            return False
        threshold = np.array(self._node.attrs.get("threshold", 0), FLOAT32).astype(self._x.dtype)
        above = self._add("Greater", self._x, self._constant(threshold))
        return self._finish("Cast", above, to=ONNX_NUMBERS[dtype_of(self._node)])

    def extractor(self) -> bool:
        # A vector gives a matrix of one row.
        shape = self._constant(np.array([1, -1] if self._x.rank == 1 else [-1], INT64))
        indices = self._add("Reshape", self._node.input(1), shape)
        return self._finish("Gather", self._x, indices, axis=-1)

    def _reals(self) -> Value:
        if self._x.dtype == FLOAT32:
            return self._x
        return self._add("Cast", self._x, to=ONNX_NUMBERS[FLOAT32])

    def _constant(self, array: Array) -> Value:
        return self._rewriter.graph.new_constant(f"{self._node.name}/constant", array)

    def _finish(self, op_type: str, *inputs: Value, **attrs: int) -> bool:
        self._rewriter.replace(self._node, op_type, inputs, **attrs)
        return True


SPELLINGS = MappingProxyType(
    {
        "ArrayFeatureExtractor": _Speller.extractor,
        "Binarizer": _Speller.binarizer,
        "Normalizer": _Speller.normalizer,
        "Scaler": _Speller.scaler,
    }
)


def _number_classes(rewriter: Rewriter, node: Node) -> None:
    """No native kernel writes strings, so the classifier gives numbers and a Gather names them."""
    graph, names, label = rewriter.graph, class_labels(node), node.output
    attrs = {key: setting for key, setting in node.attrs.items() if "classlabels" not in key}
    spelling = "int64s" if node.op_type.startswith("Tree") else "ints"
    attrs[f"classlabels_{spelling}"] = list(range(len(names)))
    numbered = rewriter.replace(node, node.op_type, node.inputs)
    numbered.domain, numbered.opset, numbered.attrs = node.domain, node.opset, attrs
    numbers = numbered.outputs[0] = Value(graph.fresh_name(f"{node.name}/class"))
    numbers.producer = numbered
    infer_node(numbered)
    table = graph.new_constant(f"{node.name}/labels", names)
    graph.add(Node("Gather", graph.fresh_name(f"{node.name}/Gather"), [table, numbers], [label]))


def _spell_out(rewriter: Rewriter, node: Node) -> bool:
    if node.domain != DOMAIN or not node.outputs[0] or rewriter.assigns_to(node.input(0)):
        return False
    if is_predictor(node) and node.output.dtype == STRING:
        _number_classes(rewriter, node)
        return True
    spell = SPELLINGS.get(node.op_type)
    return spell is not None and bool(node.input(0).rank) and spell(_Speller(rewriter, node))


CLASSICAL_OPERATORS = Pass("classical_operators", lambda rewriter: partial(_spell_out, rewriter))
