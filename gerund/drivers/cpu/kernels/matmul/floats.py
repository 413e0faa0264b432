"""MatMul and Gemm in float32, float16 and bfloat16, with their epilogues."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gerund.drivers.cpu.arguments import Items, Ref, Untyped
from gerund.drivers.cpu.dsl import Lanes, Val, fma
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.matmul import strassen
from gerund.drivers.cpu.kernels.matmul.bfloat16 import PairDot, pack_pairs, pair_dot
from gerund.drivers.cpu.kernels.matmul.blocks import (
    Branch,
    FinishBlocks,
    MultiplyBlocks,
    Problem,
    plan_blocks,
    product_arguments,
)
from gerund.drivers.cpu.kernels.matmul.microkernel import (
    TILE_ROWS,
    RegisterTile,
    pack_panels,
    panel_width,
)
from gerund.drivers.cpu.kernels.matmul.staging import (
    PanelsArguments,
    RowsArguments,
    StagePanels,
    StageRows,
)
from gerund.drivers.cpu.parts.emitter import supports_expression
from gerund.drivers.cpu.parts.row_operands import (
    SINGLE_OR_HALF,
    RowExpression,
    index_map,
    is_row_major,
)
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType, Node
from gerund.graph.dtypes import BFLOAT16, FLOAT32
from gerund.graph.traced import may_hold
from gerund.lower.forms import Product
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import broadcast, static
from gerund.plan.tasks import ALIGNMENT, Sizes

OP_TYPES = frozenset({"Gemm", "MatMul"})


@dataclass(frozen=True)
class FloatArithmetic:
    panels: DType
    sums: DType = FLOAT32
    tallest: int = TILE_ROWS
    dot: PairDot | None = None

    def tile(self, k: TileCode, rows: int) -> RegisterTile:
        return RegisterTile(k, rows, multiply_add=self.dot or fma)

    def correction(self, k: TileCode, sources: Items[Untyped]) -> Callable[[Val, Val, Lanes], Val]:
        return lambda sums, column, lanes: sums


class MatMul:
    def __init__(self, node: Node, form: Product, context: Context) -> None:
        self._context, self._form = context, form
        self._width = panel_width(context.machine)
        self._branches = len(node.outputs)
        self._inputs = len(node.inputs) // self._branches
        left, right = dtype_of(node, 0), dtype_of(node, 1)
        constants = [value.constant for value in node.inputs[1 :: self._inputs] if value]
        weights = [_as_right(w, form.transpose_b) for w in constants if w is not None]
        self._dot = dot = pair_dot(context) if weights else None
        self.name = "matmul bf16" if dot else "matmul"
        may_mix_rows = context.strassen and bool(weights) and not (form.independent_rows or dot)
        is_large = may_mix_rows and all(map(strassen.suits, weights))
        layout = (self._width, 2 if is_large else 1, bool(dot))
        self._weights = [
            context.pack(("panels", *layout), [w], partial(_pack_weights, w, *layout))
            for w in weights
        ]
        self._stage_rows, self._stage_panels = None, None
        factors = BFLOAT16 if dot else FLOAT32
        if dot or left != FLOAT32 or form.transpose_a:
            self._stage_rows = context.compile(StageRows(left, factors, form.transpose_a))
        if not self._weights:
            self._stage_panels = context.compile(StagePanels(right, form.transpose_b))
        self._epilogue = RowExpression.of(form.epilogue, node)
        arithmetic = FloatArithmetic(right if weights and not dot else FLOAT32, dot=dot)
        self._finish = context.compile(FinishBlocks(arithmetic, self._epilogue))
        self._multiply = context.compile(MultiplyBlocks(arithmetic))
        self._strassen = context.compile(strassen.MultiplyByStrassen()) if is_large else None

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        a, b, output = inputs[0], inputs[1], outputs[0]
        assert a is not None and b is not None and output is not None
        left = (1, *a) if len(a) == 1 else _as_matrices(a, self._form.transpose_a)
        right = _as_matrices((*b, 1) if len(b) == 1 else b, self._form.transpose_b)
        (rows, depth), columns = left[-2:], right[-1]
        batch = static(broadcast(left[:-2], right[:-2]))
        if not depth or math.prod(output) != math.prod(batch) * rows * columns:
            return None
        if len(b) == 1 and self._epilogue.operands:
            return None

        phases, scratch_bytes, source = [], 0, Ref.input(0)
        # From here on, depth counts the 32-bit elements of a row.
        elements, depth = depth, (depth + 1) // 2 if self._dot else depth
        if self._stage_rows:
            count = math.prod(left[:-1])
            tiles, per_tile = self._context.split(count, elements)
            staging = RowsArguments(
                matrices=source,
                staged=Ref.scratch(),
                rows=rows,
                depth=elements,
                padded=2 * depth if self._dot else depth,
                count=count,
                per_tile=per_tile,
            )
            phases.append(self._stage_rows.phase(tiles, staging))
            source, scratch_bytes = Ref.scratch(), -(-count * depth * 4 // ALIGNMENT) * ALIGNMENT
        panels = -(-columns // self._width)
        panel_size, sources = depth * self._width, [Ref.packed(w) for w in self._weights]
        if self._stage_panels:
            panel_size += self._context.machine.lanes * self._width
            count, sources = math.prod(right[:-2]) * panels, [Ref.scratch(scratch_bytes)]
            tiles, per_tile = self._context.split(count, panel_size)
            packing = PanelsArguments(
                matrices=Ref.input(1),
                staged=sources[0],
                depth=depth,
                columns=columns,
                panels=panels,
                panel_size=panel_size,
                count=count,
                per_tile=per_tile,
            )
            phases.append(self._stage_panels.phase(tiles, packing))
            scratch_bytes += count * panel_size * 4

        branches = []
        for number, weights in enumerate(sources):
            operands = self._epilogue.bind(inputs, output, columns, number * self._inputs)
            if operands is None:
                return None
            branches.append(
                Branch(panels=weights, output=Ref.output(number), corrections=(), epilogue=operands)
            )

        if math.prod(right[:-2]) == 1:
            rows, batch = rows * math.prod(batch), ()
        offsets = (
            index_map(left[:-2], batch, rows * depth),
            index_map(right[:-2], batch, panels * panel_size),
        )
        count = math.prod(batch)
        problem = Problem(rows, columns, depth, panel_size, self._branches)
        pays, thread_bytes = False, 0
        if self._strassen:
            # One sequence decides, so that it gets the same bits alone and in a batch.
            pays = strassen.pays(self._context, problem._replace(rows=output[-2]))
        if self._strassen and may_hold(pays):
            tiles, arguments, needed = strassen.plan_strassen(
                self._context, self._strassen, problem, output[-2], source, branches
            )
            thread_bytes = needed * pays
            phases.append(self._finish.phase(tiles * pays, arguments))
        if may_hold(is_plain := pays == 0):
            blocks = plan_blocks(self._context, count, problem)
            thread_bytes += blocks.sums_bytes(self._context) * is_plain
            product = product_arguments(self._multiply, problem, blocks, source, branches, offsets)
            phases.append(self._finish.phase(count * blocks.tiles(problem) * is_plain, product))
        return CpuLaunch(phases, scratch_bytes, thread_bytes)


def _pack_weights(weights: Array, width: int, multiple: int, in_pairs: bool) -> Array:
    return pack_panels(pack_pairs(weights) if in_pairs else weights, width, multiple)


def _as_right(weights: Array, transposed: bool) -> Array:
    if weights.ndim == 1:
        return weights[:, None]
    return weights.swapaxes(-1, -2) if transposed else weights


def _as_matrices(shape: Sizes, transposed: bool) -> Sizes:
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape


def supports(node: Node) -> bool:
    return (
        isinstance(node.form, Product)
        and dtype_of(node) in SINGLE_OR_HALF
        and supports_expression(node.form.epilogue)
        and is_row_major(node)
        # Cannot be packed. The shape rule refuses it.
        and node.input(1).rank != 0
        # The last axis of the output is then not that of the columns.
        and not (node.input(1).rank == 1 and node.form.epilogue.operands)
    )


def prepare(node: Node, context: Context) -> MatMul:
    assert isinstance(node.form, Product)
    return MatMul(node, node.form, context)
