"""MatMulInteger with constant weights. No intermediate sum ever saturates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gerund.drivers.cpu.dsl import Lanes, Val
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Phase, Ref, Shapes
from gerund.drivers.cpu.kernels.matmul.blocks import MultiplyBlocks, Problem, plan_blocks
from gerund.drivers.cpu.kernels.matmul.integer_dots import Dot, choose_dot
from gerund.drivers.cpu.kernels.matmul.microkernel import RegisterTile, pack_panels, panel_width
from gerund.drivers.cpu.kernels.matmul.staging import StageRows
from gerund.drivers.cpu.parts.emitter import supports_expression
from gerund.drivers.cpu.parts.row_operands import RowExpression, index_map, is_row_major
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType, Node
from gerund.graph.dtypes import INT32
from gerund.lower.forms import IntegerProduct
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"MatMulInteger"})

# A branch's panels, output and column sums come before the node's inputs.
_FIRST_INPUT = 3


@dataclass(frozen=True)
class IntegerArithmetic:
    """The weights' zero point is packed into them; that of the rows is taken off afterwards."""

    dot: Dot
    source: DType
    zero_point: int | None
    sums: DType = INT32
    panels: DType = INT32

    @property
    def tallest(self) -> int:
        return self.dot.tallest

    @property
    def shift(self) -> int:
        """What staging adds to the rows to fit them into the type that the instruction takes."""
        if self.dot.left.itemsize > 1:
            return 0
        return int(np.iinfo(self.dot.left).min - np.iinfo(self.source).min)

    def tile(self, k: TileCode, rows: int) -> RegisterTile:
        return RegisterTile(k, rows, dtype=INT32, multiply_add=partial(self.dot.emit, k))

    def correction(self, k: TileCode, first_buffer: Val) -> Callable[[Val, Val, Lanes], Val]:
        column_sums, zero = k.pointer_at(first_buffer, INT32), k.constant(self.shift, INT32)
        if self.zero_point is not None:
            zero += k.pointer_at(first_buffer + 1 + self.zero_point, self.source)[0].to(INT32)
        return lambda sums, column, lanes: sums - column_sums.load(column, lanes) * zero


class IntegerMatMul:
    name = "integer_matmul"

    def __init__(self, node: Node, form: IntegerProduct, context: Context) -> None:
        self._context, self._form = context, form
        self._inputs = len(node.inputs) // len(node.outputs)
        firsts = range(0, len(node.inputs), self._inputs)
        sources = [_weights_and_zero_point(node, form, first) for first in firsts]
        centred = [_centre(*pair) for pair in sources]
        self._dot = dot = choose_dot(context.machine, centred)
        width = panel_width(context.machine)
        self._packed = [
            (
                context.pack(("steps", dot, width), pair, partial(_pack, weights, dot, width)),
                context.pack("column sums", pair, partial(weights.sum, 0, INT32)),
            )
            for pair, weights in zip(sources, centred, strict=True)
        ]
        arithmetic = IntegerArithmetic(dot, dtype_of(node), form.a_zero_point)
        self._stage = 0
        if dot.left != dtype_of(node) or len(centred[0]) % dot.step:
            self._stage = context.compile(
                StageRows(dtype_of(node), dot.left, shift=arithmetic.shift)
            )
        self._epilogue = RowExpression.of(form.epilogue, node)
        self._multiply = context.compile(
            MultiplyBlocks(arithmetic, self._epilogue, _FIRST_INPUT, _FIRST_INPUT + self._inputs)
        )

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        a, b, output = inputs[0], inputs[1], outputs[0]
        assert a is not None and b is not None and output is not None
        rows, (depth, columns) = math.prod(a[:-1]), b
        operands = self._epilogue.bind(inputs, output, columns)
        if operands is None or math.prod(output) != rows * columns:
            return None
        steps = -(-depth // self._dot.step)
        phases, source = [], Ref.input(0)
        if self._stage:
            tiles, per_tile = self._context.split(rows, depth // 2)
            sizes = (rows, depth, steps * self._dot.step, rows, per_tile)
            phases.append(Phase(self._stage, tiles, (source, Ref.scratch()), sizes))
            source = Ref.scratch()
        buffers = [source]
        for branch, (panels, column_sums) in enumerate(self._packed):
            own = map(Ref.input, range(branch * self._inputs, (branch + 1) * self._inputs))
            buffers += [Ref.packed(panels), Ref.output(branch), Ref.packed(column_sums), *own]
        panel_size = steps * panel_width(self._context.machine)
        problem = Problem(rows, columns, steps, panel_size, len(self._packed))
        blocks = plan_blocks(self._context, 1, problem)
        unbatched = index_map((), (), 0) or []
        numbers = (*problem, *blocks, *unbatched, *unbatched, *operands)
        phases.append(Phase(self._multiply, blocks.tiles(problem), buffers, numbers))
        scratch_bytes = rows * steps * 4 if self._stage else 0
        return CpuLaunch(phases, scratch_bytes, blocks.sums_bytes(self._context))


def _weights_and_zero_point(node: Node, form: IntegerProduct, first: int) -> list[Array]:
    positions = (1,) if form.b_zero_point is None else (1, form.b_zero_point)
    return [a for position in positions if (a := node.input(first + position).constant) is not None]


def _centre(weights: Array, zero_point: Array | None = None) -> Array:
    return weights.astype(np.int16) - (0 if zero_point is None else zero_point.ravel())


def _pack(weights: Array, dot: Dot, width: int) -> Array:
    """Panels in which a 32-bit element holds a column's weights for one step."""
    padded = np.pad(weights, ((0, -len(weights) % dot.step), (0, 0))).astype(dot.right)
    steps = padded.reshape(-1, dot.step, weights.shape[1]).swapaxes(1, 2)
    return pack_panels(np.ascontiguousarray(steps).view(INT32)[..., 0], width)


def supports(node: Node) -> bool:
    form = node.form
    if not isinstance(form, IntegerProduct):
        return False
    weights = node.input(1).constant
    if weights is None or weights.ndim != 2 or not weights.size:
        return False
    if form.b_zero_point is not None:
        zero_point = node.input(form.b_zero_point)
        if zero_point.constant is None or zero_point.shape not in ((), (1,), weights.shape[1:]):
            return False
    return (
        (form.a_zero_point is None or node.input(form.a_zero_point).shape in ((), (1,)))
        and supports_expression(form.epilogue)
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> IntegerMatMul:
    assert isinstance(node.form, IntegerProduct)
    return IntegerMatMul(node, node.form, context)
