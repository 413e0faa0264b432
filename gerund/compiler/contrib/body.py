"""Writes the ONNX function that stands for one call of an operator."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gerund.errors import Code, GerundError
from gerund.graph import Array, Value

_OPSET = 23

# (body, *the name of each input, "" if it is left out) -> the name of each output
Expansion: TypeAlias = Callable[..., str | list[str]]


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

    def plus(self, x: str, addend: str) -> str:
        return self.op("Add", x, addend) if addend else x

    def times(self, x: str, factor: float, like: str) -> str:
        """`like` is an argument with the type of `x`."""
        return x if factor == 1 else self.op("Mul", x, np.array(factor, self.value(like).dtype))

    def reshaped(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, np.array(shape, np.int64))

    def function(self, results: str | list[str]) -> onnx.FunctionProto:
        outputs = [results] if isinstance(results, str) else results
        for index, name in enumerate(self._call.output):
            self.refuse_if(name and not any(outputs[index : index + 1]), f"output {index}")
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_function("", "", list(self._inputs), outputs, self._nodes, opsets)
