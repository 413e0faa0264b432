"""Fused elementwise expressions, with broadcasting decided when the kernel is bound."""

from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Memory, MemoryList, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts.emitter import EXPRESSION_OPS, emit_expression, supports_expression
from gerund.drivers.cpu.parts.walk import Walk, WalkArguments, plan_walk
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Node, Value
from gerund.lower.expression import Elementwise, Expression
from gerund.lower.layout import lies_as
from gerund.lower.terms import QUANTISERS
from gerund.plan.layouts import coalesce, strides_of

OP_TYPES = EXPRESSION_OPS | {"BatchNormalization", "Clip", "Mean", "Sum", *QUANTISERS}

# How an operand lies along the output's innermost axis: element for element; that or repeating
# one element, as only the sizes will tell; with any stride; or as the one element that it has.
DENSE, BROADCAST, STRIDED, SINGLE = "dense", "broadcast", "strided", "single"

# A strided operand is gathered this many elements at a time.
_CHUNK = 256


class MapArguments(Arguments):
    output: Memory
    operands: MemoryList
    # Over the output and then the operands.
    walk: WalkArguments


@dataclass(frozen=True)
class Map:
    expression: Expression
    access: tuple[str, ...]

    def emit(self, k: TileCode, a: MapArguments) -> None:
        terms = self.expression.operands
        output = a.output.of(self.expression.terms[-1].dtype)
        operands = [
            m.of(t.dtype) for m, t in zip(a.operands.exactly(len(terms)), terms, strict=True)
        ]
        singles = {
            term.index: operand[0]
            for term, access, operand in zip(terms, self.access, operands, strict=True)
            if access == SINGLE
        }
        walk = Walk(k, a.walk, 1 + len(terms))
        for run in walk.runs():
            step = _CHUNK if STRIDED in self.access else run.length
            for start in k.range(0, run.length, step):
                length = (run.length - start).at_most(step)
                rows = {
                    term.index: _row(k, access, operand + (offset + start * stride), stride, length)
                    for term, access, operand, offset, stride in zip(
                        terms, self.access, operands, run.offsets[1:], walk.strides[1:], strict=True
                    )
                    if access != SINGLE
                }
                target = output + (run.offsets[0] + start)
                for i, lanes in k.vectors(0, length):
                    loaded = {at: row.load(i & moves, lanes) for at, (row, moves) in rows.items()}
                    loaded |= singles
                    value = emit_expression(k, self.expression, loaded.__getitem__, lanes=lanes)
                    target.store(i, value, lanes)


def _row(k: TileCode, access: str, start: Pointer, stride: Val, length: Val) -> tuple[Pointer, Val]:
    """Contiguous elements, and a mask for offsets into them: zero if one vector repeats."""
    if access == DENSE:
        return start, k.constant(-1)
    bits = start.view(f"u{start.dtype.itemsize}")
    copy = k.stack(bits.dtype, _CHUNK if access == STRIDED else k.lanes)
    copy.store(0, bits[0], k.lanes)
    if access == STRIDED:
        with k.when(stride > 1):
            for i in k.range(length):
                copy[i] = bits[i * stride]
    return start.where(stride == 1, copy), select(stride == 0, k.constant(0), -1)


def _access(operand: Value, output: Value) -> str:
    if operand.shape is not None and all(size == 1 for size in operand.shape):
        return SINGLE
    if operand.shape is None or output.shape is None:
        return BROADCAST if operand.layout is output.layout is None else STRIDED
    if operand.shape == output.shape and lies_as(operand, output.layout):
        return DENSE
    missing = len(output.shape) - len(operand.shape)
    order = [axis - missing for axis in output.layout or range(len(output.shape))]
    agrees = lies_as(operand, tuple(axis for axis in order if axis >= 0))
    return BROADCAST if agrees else STRIDED


class MapKernel:
    name = "elementwise"

    def __init__(self, node: Node, expression: Expression, context: Context) -> None:
        self._context = context
        self._layout = node.output.layout
        self._operands = [
            (term.index, node.input(term.index).layout) for term in expression.operands
        ]
        self._refs = [Ref.input(index) for index, _ in self._operands]
        self._cost = 1 + len(expression.terms) // 3
        access = tuple(_access(node.input(index), node.output) for index, _ in self._operands)
        self._dense = [1 + i for i, kind in enumerate(access) if kind == DENSE]
        self._function = context.compile(Map(expression, access))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        shape = outputs[0] or ()
        strides = [strides_of(shape, self._layout)]
        strides += [strides_of(inputs[i] or (), layout, len(shape)) for i, layout in self._operands]
        # An operand that looked as large as the output at load may broadcast in this request.
        if any(strides[operand] != strides[0] for operand in self._dense):
            return None
        tiles, walk = plan_walk(self._context, coalesce(shape, strides), self._cost)
        arguments = MapArguments(output=Ref.output(), operands=self._refs, walk=walk)
        return CpuLaunch([self._function.phase(tiles, arguments)])


def supports(node: Node) -> bool:
    return isinstance(node.form, Elementwise) and supports_expression(node.form.expression)


def prepare(node: Node, context: Context) -> MapKernel:
    assert isinstance(node.form, Elementwise)
    return MapKernel(node, node.form.expression, context)
