"""Scaled dot-product attention, fitted to the strides that its operands come with."""

import math
from dataclasses import replace
from typing import NamedTuple

from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes, thread_areas
from gerund.drivers.cpu.kernels.attention.tiles import (
    AttendFew,
    AttendMany,
    AttentionAreas,
    AttentionArguments,
    HeadsArguments,
)
from gerund.drivers.cpu.kernels.matmul.microkernel import TILE_ROWS, narrow_width
from gerund.drivers.cpu.parts.emitter import supports_expression
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF, RowExpression, is_row_major
from gerund.graph import Node
from gerund.graph.traced import least, most, pick
from gerund.lower.expression import Check
from gerund.lower.forms import Attention, Heads
from gerund.ops.core.operator import dtype_of
from gerund.plan.tasks import Sizes

# It runs a fusion, and no ONNX operator as such.
OP_TYPES: frozenset[str] = frozenset()

_MOST_UNPACKED_QUERIES = 2
_STRIP_ROWS = 4 * TILE_ROWS


class _View(NamedTuple):
    """An operand as [batch, head, position, feature]."""

    shape: Sizes
    strides: Sizes
    group: int

    def arguments(self, start: Ref, outer_axis: int = 2) -> HeadsArguments:
        batch, head = (self.strides[axis] * (self.shape[axis] > 1) for axis in (0, 1))
        return HeadsArguments(
            start=start,
            batch_stride=batch,
            head_stride=head,
            group=self.group,
            stride=self.strides[outer_axis],
        )


def _view(shape: Sizes | None, heads: Heads) -> _View:
    assert shape is not None
    sizes = [1] * (4 - len(shape)) + [shape[axis] for axis in heads.axes]
    strides = [0] * (4 - len(shape)) + [math.prod(shape[axis + 1 :]) for axis in heads.axes]
    sizes[1] *= heads.group
    return _View(tuple(sizes), tuple(strides), heads.group)


class Attend:
    name = "attention"

    def __init__(self, node: Node, form: Attention, context: Context) -> None:
        self._context, self._form = context, form
        self._scores = RowExpression.of(replace(form.scores, stored=Check.NONE), node)
        self._keys_are_rows = form.key.axes[-1] == len(form.key.axes) - 1
        assert node.output.dtype is not None
        settings = (
            (node.output.dtype, *(dtype_of(node, index) for index in range(3))),
            self._scores,
            self._keys_are_rows,
            form.scores.stored is Check.MASKED,
            form.zero_nan_rows,
        )
        self._many = context.compile(AttendMany(*settings))
        self._few = context.compile(AttendFew(*settings))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        form = self._form
        output, query = _view(outputs[0], form.output), _view(inputs[0], form.query)
        key, value = _view(inputs[1], form.key), _view(inputs[2], form.value)
        (batch, heads, queries, features), (keys, depth) = output.shape, key.shape[2:]
        operands = self._scores.bind(inputs, (batch, heads, queries, keys), keys)
        fits = (query.shape[2], value.shape[2]) == (queries, keys)
        if operands is None or not (fits and keys and depth):
            return None

        wanted = -(-4 * self._context.threads // (batch * heads))
        strips = -(-queries // _STRIP_ROWS)
        strip = least(queries, -(-queries // (strips * TILE_ROWS)) * TILE_ROWS)
        block_rows = most(1, strips // wanted) * strip
        blocks = -(-queries // block_rows)

        width, lanes = narrow_width(self._context.machine), self._context.machine.lanes
        all_keys, all_features = (-(-size // width) * width for size in (keys, features))
        # One more cache line keeps the rows of a strip in different sets of the cache.
        stride = all_keys + 16
        is_few = queries <= _MOST_UNPACKED_QUERIES
        starts, size = thread_areas(
            keys=pick(is_few, 0, all_keys * depth + lanes * width),
            values=pick(is_few, 0, all_features * keys),
            queries=strip * depth + lanes,
            scores=strip * stride,
            results=strip * all_features,
            factors=strip,
        )
        arguments = AttentionArguments(
            output=output.arguments(Ref.output()),
            query=query.arguments(Ref.input(0)),
            key=key.arguments(Ref.input(1), 2 if self._keys_are_rows else 3),
            value=value.arguments(Ref.input(2)),
            heads=heads,
            queries=queries,
            keys=keys,
            depth=depth,
            features=features,
            blocks=blocks,
            block_rows=block_rows,
            strip=strip,
            score_stride=stride,
            areas=AttentionAreas(**starts),
            score_operands=operands,
        )
        function = self._many.unless(is_few, self._few)
        return CpuLaunch([function.phase(batch * heads * blocks, arguments)], thread_bytes=size)


def supports(node: Node) -> bool:
    form = node.form
    return (
        isinstance(form, Attention)
        and {form.scores.dtype, *(dtype_of(node, index) for index in range(3))} <= SINGLE_OR_HALF
        and supports_expression(form.scores)
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> Attend:
    assert isinstance(node.form, Attention)
    return Attend(node, node.form, context)
