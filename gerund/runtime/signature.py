"""A model's inputs and outputs, and the check of a request against them."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Graph, Symbol, Value, format_shape, is_static
from gerund.graph.dtypes import dtype_name
from gerund.plan.tasks import Sizes
from gerund.runtime.api import TensorSpec
from gerund.wire.strings import as_strings, holds_text


def input_specs(graph: Graph) -> list[TensorSpec]:
    return [_spec(value.name, value, value.name in graph.defaults) for value in graph.inputs]


def output_specs(graph: Graph) -> list[TensorSpec]:
    return [_spec(name, value, False) for name, value in graph.outputs.items()]


def _spec(name: str, value: Value, optional: bool) -> TensorSpec:
    sizes = (str(dim) if isinstance(dim, Symbol) else int(dim) for dim in value.shape or ())
    shape = None if value.shape is None else tuple(sizes)
    return TensorSpec(name, dtype_name(value.dtype), shape, optional)


class InputCheck:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names = dict.fromkeys(value.name for value in graph.inputs).keys()
        # For each input, its rank and the axes whose sizes are fixed.
        self._demands = [
            (value.rank, [pair for pair in enumerate(value.shape or ()) if is_static(pair[1:])])
            for value in graph.inputs
        ]

    def given(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """As `bind`, but by name and without the defaults."""
        pairs = zip(self._names, self.bind(given), strict=True)
        return {name: array for name, array in pairs if name in given}

    def bind(self, given: Mapping[str, Array]) -> list[Array]:
        """The arrays in the graph's order, or an error that names the first wrong one."""
        if given.keys() != self._names:
            check_names("input", given, self._names)
        defaults = self._graph.defaults
        arrays, fits = [], True
        for value, (rank, fixed) in zip(self._graph.inputs, self._demands, strict=True):
            if value.name not in given and value.name not in defaults:
                raise _refusal(value, f"is missing; the request has {_quoted(given) or 'none'}")
            tensor = given[value.name] if value.name in given else defaults[value.name]
            if value.holds_objects and holds_text(tensor):
                tensor = as_strings(f"input {value.name!r}", tensor)
            array = np.asarray(tensor)
            if array.dtype != value.dtype:
                array = _in_native_order(value, array)
            arrays.append(array)
            shape = array.shape
            fits = fits and rank in (len(shape), None)
            for axis, size in fixed:
                fits = fits and shape[axis] == size
        if not fits:
            check_shapes(self._graph, [array.shape for array in arrays])
        return arrays


def _in_native_order(value: Value, array: Array) -> Array:
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype != value.dtype:
        raise _refusal(value, f"has the wrong type: got {dtype_name(dtype)}")
    return array.astype(dtype)


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise GerundError(
            Code.INVALID_ARGUMENT,
            f"unknown {kind} {_quoted(unknown)}; the model has {_quoted(known) or 'none'}",
        )


def check_shapes(graph: Graph, shapes: Iterable[Sizes]) -> None:
    """Ranks and fixed sizes must be as declared. A size's name demands nothing."""
    for value, shape in zip(graph.inputs, shapes, strict=True):
        if value.shape is None:
            continue
        if len(shape) != len(value.shape):
            raise _refusal(
                value,
                f"needs rank {len(value.shape)}: got rank {len(shape)}, {format_shape(shape)}",
            )
        for axis, (size, dim) in enumerate(zip(shape, value.shape, strict=True)):
            if not isinstance(dim, Symbol) and size != dim:
                problem = f"needs size {dim} on axis {axis}: got {format_shape(shape)}"
                raise _refusal(value, problem)


def _refusal(value: Value, problem: str) -> GerundError:
    wanted = f"{dtype_name(value.dtype)}{format_shape(value.shape)}"
    return GerundError(Code.INVALID_ARGUMENT, f"input {value.name!r} ({wanted}) {problem}")


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
