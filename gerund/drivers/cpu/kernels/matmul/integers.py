"""MatMulInteger with constant weights. No intermediate sum ever saturates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gerund.drivers.cpu.arguments import Items, Ref, Untyped
from gerund.drivers.cpu.dsl import Lanes, Val
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.matmul.blocks import (
    Branch,
    FinishBlocks,
    MultiplyBlocks,
    Problem,
    plan_blocks,
    product_arguments,
)
from gerund.drivers.cpu.kernels.matmul.integer_dots import Dot, choose_dot
from gerund.drivers.cpu.kernels.matmul.microkernel import RegisterTile, pack_panels, panel_width
from gerund.drivers.cpu.kernels.matmul.staging import RowsArguments, StageRows
from gerund.drivers.cpu.parts.emitter import supports_expression
from gerund.drivers.cpu.parts.row_operands import RowExpression, index_map, is_row_major
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType, Node
from gerund.graph.dtypes import INT32
from gerund.lower.forms import IntegerProduct
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"MatMulInteger"})


@dataclass(frozen=True)
class IntegerArithmetic:
    """The weights' zero point is packed into them; that of the rows is taken off afterwards."""

    dot: Dot
    source: DType
    has_zero_point: bool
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

    def correction(self, k: TileCode, sources: Items[Untyped]) -> Callable[[Val, Val, Lanes], Val]:
        """The sources are the sums of the weights' columns, and the rows' zero point if any."""
        first, *zero_points = sources.exactly(1 + self.has_zero_point)
        column_sums, zero = first.of(INT32), k.constant(self.shift, INT32)
        for zero_point in zero_points:
            zero += zero_point.of(self.source)[0].to(INT32)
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
        arithmetic = IntegerArithmetic(dot, dtype_of(node), form.a_zero_point is not None)
        self._stage = None
        if dot.left != dtype_of(node) or len(centred[0]) % dot.step:
            self._stage = context.compile(
                StageRows(dtype_of(node), dot.left, shift=arithmetic.shift)
            )
        self._epilogue = RowExpression.of(form.epilogue, node)
        self._finish = context.compile(FinishBlocks(arithmetic, self._epilogue))
        self._multiply = context.compile(MultiplyBlocks(arithmetic))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        a, b, output = inputs[0], inputs[1], outputs[0]
        assert a is not None and b is not None and output is not None
        rows, (depth, columns) = math.prod(a[:-1]), b
        if math.prod(output) != rows * columns:
            return None
        steps = -(-depth // self._dot.step)
        phases, source = [], Ref.input(0)
        if self._stage:
            tiles, per_tile = self._context.split(rows, depth // 2)
            staging = RowsArguments(
                matrices=source,
                staged=Ref.scratch(),
                rows=rows,
                depth=depth,
                padded=steps * self._dot.step,
                count=rows,
                per_tile=per_tile,
            )
            phases.append(self._stage.phase(tiles, staging))
            source = Ref.scratch()
        branches = []
        for number, (panels, column_sums) in enumerate(self._packed):
            first_input = number * self._inputs
            operands = self._epilogue.bind(inputs, output, columns, first_input)
            if operands is None:
                return None
            corrections = [Ref.packed(column_sums)]
            if self._form.a_zero_point is not None:
                corrections.append(Ref.input(first_input + self._form.a_zero_point))
            branches.append(
                Branch(
                    panels=Ref.packed(panels),
                    output=Ref.output(number),
                    corrections=corrections,
                    epilogue=operands,
                )
            )
        panel_size = steps * panel_width(self._context.machine)
        problem = Problem(rows, columns, steps, panel_size, len(self._packed))
        blocks = plan_blocks(self._context, 1, problem)
        unbatched = index_map((), (), 0)
        product = product_arguments(
            self._multiply, problem, blocks, source, branches, (unbatched, unbatched)
        )
        phases.append(self._finish.phase(blocks.tiles(problem), product))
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
