"""Operators that go along one axis in order: running sums and the position of an extreme."""

from collections.abc import Iterator
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, computed_as
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts.emitter import NATIVE_TYPES, check
from gerund.drivers.cpu.parts.walk import Walk, WalkArguments, plan_walk
from gerund.drivers.cpu.spec import Spec
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import INT64
from gerund.lower.expression import Check, check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import axis_of
from gerund.plan.layouts import coalesce, strides_of

_RUNNING = frozenset({"CumSum", "CumProd"})
OP_TYPES = _RUNNING | {"ArgMax", "ArgMin"}

# A scalar step costs as much as this many elements of a vector loop.
_STEP_COST = 8


class ScanArguments(Arguments):
    output: Memory
    data: Memory
    # Of the axis that is scanned.
    size: Integer
    stride: Integer
    # Over the first element of each line, in the output and the data.
    walk: WalkArguments


def _lines(
    k: TileCode, a: ScanArguments, output_type: DType, data_type: DType
) -> Iterator[tuple[Pointer, Pointer]]:
    output, data, walk = a.output.of(output_type), a.data.of(data_type), Walk(k, a.walk, 2)
    for (output_at, data_at), length, _ in walk.runs():
        for i in k.range(length):
            yield output + (output_at + i * walk.strides[0]), data + (data_at + i * walk.strides[1])


@dataclass(frozen=True)
class Running:
    dtype: DType
    product: bool
    exclusive: bool
    reverse: bool
    read: Check
    stored: Check

    def emit(self, k: TileCode, a: ScanArguments) -> None:
        for target, source in _lines(k, a, self.dtype, self.dtype):
            total = k.variable(k.constant(self.product, computed_as(self.dtype)))
            for i in k.range(a.size):
                at = (a.size - 1 - i if self.reverse else i) * a.stride
                before, x = total.value, source[at]
                total.value = before * x if self.product else before + x
                target[at] = result = before if self.exclusive else total.value
                check(k, x, self.read)
                check(k, target.rounded(result), self.stored)


@dataclass(frozen=True)
class FindExtreme:
    dtype: DType
    largest: bool
    last: bool
    read: Check

    def _beats(self, x: Val, best: Val) -> Val:
        """A NaN beats every number."""
        better = x > best if self.largest else x < best
        if self.last:
            return better | (x == best) | x.is_nan()
        return better | (x.is_nan() & ~best.is_nan())

    def emit(self, k: TileCode, a: ScanArguments) -> None:
        for target, source in _lines(k, a, INT64, self.dtype):
            best, position = k.variable(source[0]), k.variable(0)
            for i in k.range(a.size):
                x = source[i * a.stride]
                check(k, x, self.read)
                with k.when(self._beats(x, best.value), likely=False):
                    best.value, position.value = x, i
            target[0] = position.value


class Scan:
    name = "scan"

    def __init__(self, node: Node, context: Context) -> None:
        self._node = node
        self._context = context
        self._function = context.compile(_spec(node))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        shape = inputs[0] or ()
        if self._node.op_type not in _RUNNING:
            axis = axis_of(self._node, len(shape))
        elif known[1] is not None and -len(shape) <= known[1].item() < len(shape):
            axis = known[1].item() % len(shape)
        else:
            return None
        lines = (*shape[:axis], 1, *shape[axis + 1 :])
        strides = strides_of(shape, None)
        target = strides if self._node.op_type in _RUNNING else strides_of(lines, None)
        axes = coalesce(lines, (target, strides))
        tiles, walk = plan_walk(self._context, axes, _STEP_COST * shape[axis], multiple=1)
        arguments = ScanArguments(
            output=Ref.output(),
            data=Ref.input(0),
            size=shape[axis],
            stride=strides[axis],
            walk=walk,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)])


def _spec(node: Node) -> Spec[ScanArguments]:
    source, dtype = node.input(0), dtype_of(node)
    read = check_for(source) if source.constant is None else Check.NONE
    exclusive, reverse, last = (
        bool(node.attrs.get(name)) for name in ("exclusive", "reverse", "select_last_index")
    )
    if node.op_type in _RUNNING:
        stored = check_for(node.output)
        return Running(dtype, node.op_type == "CumProd", exclusive, reverse, read, stored)
    return FindExtreme(dtype, node.op_type == "ArgMax", last, read)


def supports(node: Node) -> bool:
    return not node.domain and node.op_type in OP_TYPES and dtype_of(node) in NATIVE_TYPES


def prepare(node: Node, context: Context) -> Scan:
    return Scan(node, context)
