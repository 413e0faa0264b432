"""The overflow guard for nodes that run in numpy."""

from collections.abc import Sequence

import numpy as np

from gerund.graph import Array, Node, Value
from gerund.graph.dtypes import FLOAT_TYPES


class NumpyGuard:
    """An observer for `evaluate` that notes non-finite values, but not deliberate ones."""

    def __init__(self) -> None:
        self.tripped = False

    def __call__(
        self, node: Node, inputs: Sequence[Array | None], outputs: Sequence[Array | None]
    ) -> None:
        # Inputs count too, since a step such as Sigmoid absorbs a bad request input.
        self.note(node.inputs, inputs)
        self.note(node.outputs, outputs)

    def note(self, values: Sequence[Value | None], arrays: Sequence[Array | None]) -> None:
        for value, array in zip(values, arrays, strict=True):
            if value and value.constant is None and array is not None and not self.tripped:
                self.tripped = is_alarming(array, value)


def is_alarming(array: Array, value: Value) -> bool:
    if array.dtype not in FLOAT_TYPES or value.cleaned:
        return False
    with np.errstate(invalid="ignore"):
        return not (array < np.inf if value.masked else np.isfinite(array)).all()
