"""A recurrent layer's constants, in the order that its steps read them."""

from collections.abc import Callable

import numpy as np

from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels.matmul.microkernel import pack_panels, panel_width
from gerund.drivers.cpu.kernels.recurrent.cells import NUMBERS, Cell
from gerund.drivers.cpu.kernels.recurrent.steps import EXTRA_VECTORS
from gerund.drivers.cpu.kernels.spatial.product import round_up
from gerund.graph import Array, Node
from gerund.graph.dtypes import FLOAT32
from gerund.ops.recurrent import activations

# The positions of W, R, B and P among the inputs.
CONSTANT_INPUTS = (1, 2, 3, 7)


class Weights:
    """Columns go by stage, vector of units, gate and lane, so that a cell's gates lie together."""

    def __init__(self, node: Node, cell: Cell, context: Context) -> None:
        given = map(node.optional_input, CONSTANT_INPUTS)
        w, r, bias, peepholes = (value.constant if value else None for value in given)
        assert r is not None
        self._cell, self._lanes, width = cell, context.machine.lanes, panel_width(context.machine)
        self.directions, _, self.size = r.shape
        self.padded = round_up(self.size, width)
        self.columns = sum(cell.stages) * self.padded

        def pack(what: str, source: Array | None, arrange: Callable[[Array], Array]) -> Ref:
            if source is None:
                shape = (self.directions, max(self.columns, EXTRA_VECTORS * self.padded))
                return Ref.packed(context.pack(shape, (), lambda: np.zeros(shape, FLOAT32)))
            how = (what, cell.stages, self._lanes, width)
            return Ref.packed(context.pack(how, [source], lambda: arrange(source.astype(FLOAT32))))

        def panels(matrix: Array) -> Array:
            return pack_panels(self._as_columns(matrix.swapaxes(1, 2)), width)

        self.input, self.recurrence = (pack("gate panels", matrix, panels) for matrix in (w, r))
        self.bias = pack("gate bias", bias, self._summed_bias)
        if cell.linear_before_reset:
            self.extras = pack("reset bias", bias, lambda b: self._as_extras(b[:, -self.size :]))
        else:
            self.extras = pack("peepholes", peepholes, self._as_extras)
        numbers = _numbers(node)
        self.numbers = Ref.packed(context.pack(numbers.tobytes(), (), numbers.ravel))

    def _by_gate(self, x: Array) -> Array:
        """[..., gates * size] as [..., gate, padded]."""
        gates = x.reshape(*x.shape[:-1], -1, self.size)
        return np.pad(gates, [(0, 0)] * x.ndim + [(0, self.padded - self.size)])

    def _as_columns(self, x: Array) -> Array:
        leading = x.shape[:-1]
        vectors = self._by_gate(x).reshape(*leading, -1, self.padded // self._lanes, self._lanes)
        stages = np.split(vectors, np.cumsum(self._cell.stages[:-1], dtype=int), -3)
        return np.concatenate([s.swapaxes(-3, -2).reshape(*leading, -1) for s in stages], -1)

    def _as_extras(self, x: Array) -> Array:
        vectors = self._by_gate(x)
        return np.pad(vectors, [(0, 0), (0, EXTRA_VECTORS - vectors.shape[1]), (0, 0)])

    def _summed_bias(self, bias: Array) -> Array:
        of_input, of_state = np.split(bias.copy(), 2, 1)
        if self._cell.linear_before_reset:
            of_state[:, -self.size :] = 0
        with np.errstate(all="ignore"):
            return self._as_columns(of_input + of_state)


def _numbers(node: Node) -> Array:
    directions = activations(node)
    numbers = np.zeros((len(directions), NUMBERS), FLOAT32)
    numbers[:, 0] = node.attrs.get("clip", 0)
    for row, functions in zip(numbers, directions, strict=True):
        for index, (_, parameters) in enumerate(functions):
            row[1 + 2 * index :][: len(parameters)] = list(parameters.values())
    return numbers
