"""Writes the ONNX function that stands for one call of an operator."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gerund.errors import Code, GerundError
from gerund.graph import Array, DType, Value
from gerund.graph.dtypes import ONNX_NUMBERS
from gerund.graph.expansions import WRITTEN_AS

_OPSET = 23

# (body, *the name of each input, "" if it is left out) -> the name of each output
Expansion: TypeAlias = Callable[..., str | list[str]]


def integers(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


class Body:
    def __init__(self, call: onnx.NodeProto, inputs: Sequence[Value | None]) -> None:
        self._call = call
        self._nodes: list[onnx.NodeProto] = []
        self._inputs = {f"input{index}": value for index, value in enumerate(inputs)}
        self.arguments = [name if value else "" for name, value in self._inputs.items()]
        self.attrs: dict[str, Any] = {a.name: helper.get_attribute_value(a) for a in call.attribute}

    def value(self, argument: str) -> Value:
        if not (value := self._inputs.get(argument)):
            raise ValueError("an input is missing")
        return value

    def dtype(self, argument: str) -> DType:
        dtype = self.value(argument).dtype
        assert dtype is not None, "types are inferred in dependency order"
        return dtype

    def rank(self, argument: str) -> int:
        rank = self.value(argument).rank
        self.refuse_if(rank is None, f"{self.value(argument).name!r} of unknown rank")
        return rank or 0

    def fixed_size(self, argument: str, axis: int) -> int | None:
        """The size of that axis, unless it depends on the request."""
        shape = self.value(argument).shape
        size = shape[axis] if shape else None
        return size if isinstance(size, int) else None

    def required(self, name: str) -> Any:
        if name not in self.attrs:
            raise ValueError(f"it lacks its attribute {name}")
        return self.attrs[name]

    def wants(self, output: int) -> bool:
        return any(self._call.output[output : output + 1])

    def only(self, *names: str) -> dict[str, Any]:
        """Those of these attributes that the call has."""
        return {name: self.attrs[name] for name in names if name in self.attrs}

    def refuse_if(self, present: object, feature: str) -> None:
        if present:
            message = f"{self._call.op_type} {self._call.name!r}: {feature} is not supported"
            raise GerundError(Code.UNSUPPORTED, message)

    def op(self, op_type: str, *inputs: str | Array, **attrs: Any) -> str:
        return self.node(op_type, 1, *inputs, **attrs)[0]

    def node(self, op_type: str, count: int, *inputs: str | Array, **attrs: Any) -> list[str]:
        names = [
            given
            if isinstance(given, str)
            else self.op("Constant", value=numpy_helper.from_array(given))
            for given in inputs
        ]
        while names and not names[-1]:
            names.pop()
        outputs = [f"{op_type}_{len(self._nodes)}_{index}" for index in range(count)]
        self._nodes.append(helper.make_node(op_type, names, outputs, op_type, **attrs))
        return outputs

    def label(self, x: str, name: str) -> str:
        """Name the value just made, for those who read dumps."""
        node = self._nodes[-1]
        assert list(node.output) == [x]
        node.output[0] = name
        return name

    def size(self, x: str, axis: int) -> str:
        """The size of that axis at run time, as a vector of one."""
        return self.op("Shape", x, start=axis, end=axis + 1)

    def counting_to(self, size: str) -> str:
        return self.op("Range", np.array(0, np.int64), self.reshaped(size), np.array(1, np.int64))

    def cast(self, x: str, dtype: DType) -> str:
        return self.op("Cast", x, to=ONNX_NUMBERS[dtype])

    def number(self, number: float, like: str) -> Array:
        """`like` is an argument with the wanted type."""
        return np.array(number, self.dtype(like))

    def plus(self, x: str, addend: str) -> str:
        return self.op("Add", x, addend) if addend else x

    def times(self, x: str, factor: float, like: str) -> str:
        return x if factor == 1 else self.op("Mul", x, self.number(factor, like))

    def reshaped(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, integers(*shape))

    def unsqueezed(self, x: str, *axes: int) -> str:
        return self.op("Unsqueeze", x, integers(*axes))

    def function(self, results: str | list[str]) -> onnx.FunctionProto:
        outputs = [results] if isinstance(results, str) else results
        for index, name in enumerate(self._call.output):
            self.refuse_if(name and not any(outputs[index : index + 1]), f"output {index}")
        first = next((outputs[index] for index in range(len(outputs)) if self.wants(index)), None)
        for node in self._nodes:
            if first in node.output:
                node.attribute.append(helper.make_attribute(WRITTEN_AS, self._call.op_type))
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_function("", "", list(self._inputs), outputs, self._nodes, opsets)
