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
from gerund.graph import Array, DType
from gerund.graph.containers import holding, item_dtype, items_of, kind_of
from gerund.graph.dtypes import dtype_name
from gerund.graph.ir import NEWEST_OPSET
from gerund.session import Session
from gerund.wire.strings import as_strings, holds_text

_DEVICES = ("cpu", "emulator")
_GRAPH = "model"


class PreparedModel(base.BackendRep):
    """A model that is ready to run. It is freed by `close`, or when nothing refers to it."""

    def __init__(
        self, model: onnx.ModelProto, device: str, optimisation: int, reference: bool
    ) -> None:
        compiled = compile_model(
            model, optimisation=optimisation, reference=reference, containers=True
        )
        constants = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [info.name for info in model.graph.input if info.name not in constants]
        self._outputs = [info.name for info in model.graph.output]
        self._dtypes = {value.name: value.dtype for value in compiled.source.inputs}
        self._session = Session(device)
        self.close = weakref.finalize(self, self._session.close)
        self._session.add_graph(_GRAPH, compiled)
        self._session.build_graph(_GRAPH)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs go by name, or by position among those that have no initializer.

        The outputs can be indexed by position or by name. A sequence is a list, and an empty
        optional is None.
        """
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(arrays) != len(self._inputs):
                message = f"got {len(arrays)} inputs, but the model takes {self._inputs}"
                raise GerundError(Code.INVALID_ARGUMENT, message)
            inputs = dict(zip(self._inputs, arrays, strict=True))
        given = {name: _as_array(x, self._dtypes.get(name)) for name, x in inputs.items()}
        results = self._session.run_graph(_GRAPH, given)
        named: Callable[..., tuple[Any, ...]] = base.namedtupledict("Outputs", self._outputs)
        return named(*(_as_result(results[name]) for name in self._outputs))


def _as_array(given: Any, dtype: DType | None) -> Array:
    if dtype is None or not kind_of(dtype):
        return as_strings("an input", given) if holds_text(given) else np.asarray(given)
    if kind_of(dtype) == "optional":
        given = [] if given is None else [given]
    items = [_as_array(item, item_dtype(dtype)) for item in given]
    for item in items:
        if item.dtype != item_dtype(dtype):
            message = f"a {dtype_name(dtype)} cannot hold {dtype_name(item.dtype)}"
            raise GerundError(Code.INVALID_ARGUMENT, message)
    return holding(dtype, items)


def _as_result(array: Array) -> Any:
    if not kind_of(array.dtype):
        return array
    # Copies, since an item may be an input or a weight.
    items = [_as_result(item.copy()) for item in items_of(array)]
    return items if kind_of(array.dtype) == "sequence" else next(iter(items), None)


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
