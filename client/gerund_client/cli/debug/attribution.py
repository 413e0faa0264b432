"""What an operator would have given on the reference's inputs, which shows the error it makes."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gerund.errors import GerundError
from gerund.graph import Array, Graph, Node, Value
from gerund.graph.conversion import is_float
from gerund.graph.dtypes import FLOAT32, HALF_TYPES
from gerund.ops import evaluate


class Attribution:
    """`ours` has the graph's inputs and whatever else our run gave. `theirs` is the reference's.

    Operators whose outputs the reference lacks, such as the steps of a quantised product, count
    as part of the next one whose output it has.
    """

    def __init__(
        self, graph: Graph, ours: Mapping[Value, Array], theirs: Mapping[Value, Array], seed: int
    ) -> None:
        self._positions = {node: position for position, node in enumerate(graph.nodes())}
        self._ours, self._seed = dict(ours), seed
        self._corrected = {v: ours[v] for v in graph.inputs if v in ours} | {
            value: array for value, array in theirs.items() if array.shape == ours[value].shape
        }

    def on_their_inputs(self, value: Value) -> Array | None:
        """None if the operators before it cannot run on those."""
        node = value.producer
        if node is None:
            return None
        try:
            self._complete(self._corrected, node, self._correct)
            return self._correct(node)[node.outputs.index(value)]
        except (GerundError, KeyError):
            return None

    def _correct(self, node: Node) -> Sequence[Array | None]:
        """Numpy's results on their inputs, plus what our kernel and our rounding made of ours."""
        self._complete(self._ours, node, lambda earlier: self._evaluate(earlier, self._ours))
        results, expected = self._evaluate(node, self._corrected), self._evaluate(node, self._ours)
        for index, (value, result, plain) in enumerate(
            zip(node.outputs, results, expected, strict=True)
        ):
            actual = self._ours.get(value) if value else None
            if result is not None and plain is not None and actual is not None:
                results[index] = _shifted(result, plain, actual)
        return results

    def _complete(
        self,
        arrays: dict[Value, Array],
        node: Node,
        compute: Callable[[Node], Sequence[Array | None]],
    ) -> None:
        """Add the node's inputs to `arrays`, computed from the nearest ancestors that it has."""
        needed: set[Node] = set()
        pending = [node]
        while pending:
            for value in filter(None, pending.pop().inputs):
                if value not in arrays and value.producer and value.producer not in needed:
                    needed.add(value.producer)
                    pending.append(value.producer)
        for earlier in sorted(needed, key=self._positions.__getitem__):
            for output, array in zip(earlier.outputs, compute(earlier), strict=True):
                if output and array is not None:
                    arrays.setdefault(output, array)

    def _evaluate(self, node: Node, arrays: Mapping[Value, Array]) -> list[Array | None]:
        if node.op_type == "Variable":
            return [self._ours[node.output]]
        operands = [operand(value, arrays) if value else None for value in node.inputs]
        return evaluate(node, operands, self._seed, wide=True)


def operand(value: Value, arrays: Mapping[Value, Array]) -> Array:
    """In the type that the value's readers compute in, whichever side it is from."""
    if value.constant is not None:
        return value.constant
    with np.errstate(all="ignore"):
        dtype = FLOAT32 if value.dtype in HALF_TYPES else value.dtype
        return arrays[value].astype(dtype, copy=False)


def _shifted(result: Array, plain: Array, actual: Array) -> Array:
    """`result`, departing from numpy's as `actual` does from `plain`."""
    if not result.shape == plain.shape == actual.shape:
        return result
    if not is_float(result.dtype):
        return np.where(actual == plain, result, actual)
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(plain), result + (actual.astype(result.dtype) - plain), result)
