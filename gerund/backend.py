"""Gerund as an `onnx.backend`: this module can be handed to `onnx.backend.test.BackendTest`."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from gerund.compiler import compile_model
from gerund.errors import Code, GerundError
from gerund.graph.ir import NEWEST_OPSET
from gerund.session import Session

_DEVICES = ("cpu", "emulator")
_GRAPH = "model"


class PreparedModel(base.BackendRep):
    """A model that is ready to run. It is freed by `close`, or when nothing refers to it."""

    def __init__(
        self, model: onnx.ModelProto, device: str, optimisation: int, reference: bool
    ) -> None:
        compiled = compile_model(model, optimisation=optimisation, reference=reference)
        constants = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [info.name for info in model.graph.input if info.name not in constants]
        self._outputs = [info.name for info in model.graph.output]
        self._session = Session(device)
        self.close = weakref.finalize(self, self._session.close)
        self._session.add_graph(_GRAPH, compiled)
        self._session.build_graph(_GRAPH)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs go by name, or by position among those that have no initializer.

        The outputs can be indexed by position or by name.
        """
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(arrays) != len(self._inputs):
                message = f"got {len(arrays)} inputs, but the model takes {self._inputs}"
                raise GerundError(Code.INVALID_ARGUMENT, message)
            inputs = dict(zip(self._inputs, arrays, strict=True))
        results = self._session.run_graph(_GRAPH, {n: np.asarray(x) for n, x in inputs.items()})
        named: Callable[..., tuple[Any, ...]] = base.namedtupledict("Outputs", self._outputs)
        return named(*(results[name] for name in self._outputs))


def supports_device(device: str) -> bool:
    return _driver(device) in _DEVICES


def _driver(device: str) -> str:
    return device.lower().removesuffix(":0")


def prepare(
    model: onnx.ModelProto,
    device: str = "CPU",
    *,
    optimisation: int = 1,
    reference: bool = True,
    **_: Any,
) -> PreparedModel:
    """Compile and load. `reference=False` refuses operators that need `onnx.reference`."""
    return PreparedModel(model, _driver(device), optimisation, reference)


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    prepared = prepare(model, device, **options)
    try:
        return prepared.run(inputs)
    finally:
        prepared.close()


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int = NEWEST_OPSET,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on an array for each input that it names."""
    names = [name for name in node.input if name]
    if len(names) != len(inputs):
        message = f"got {len(inputs)} inputs, but the node takes {names}"
        raise GerundError(Code.INVALID_ARGUMENT, message)
    arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
    graph = helper.make_graph(
        [node],
        node.op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opsets = [helper.make_opsetid(node.domain, opset_version)]
    return run_model(helper.make_model(graph, opset_imports=opsets), arrays, device, **options)
