"""Attention that appends to each row's own cache: GroupQueryAttention, and Concat-then-attend."""

import math
from dataclasses import replace
from functools import partial

from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.attention.cache_rows import (
    Append,
    AppendArguments,
    CacheArguments,
    CacheSpec,
    TokenHeads,
    explain_fault,
)
from gerund.drivers.cpu.kernels.attention.cache_tiles import AttendArguments, AttendCached
from gerund.drivers.cpu.parts.emitter import supports_expression
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF, RowExpression, is_row_major
from gerund.graph import Node
from gerund.graph.traced import pick
from gerund.lower.expression import Check
from gerund.lower.forms import CachedAttention
from gerund.ops.core.operator import dtype_of
from gerund.ops.grouped_attention import Input, Settings
from gerund.plan.tasks import Sizes

OP_TYPES = frozenset({"GroupQueryAttention"})

# The queries of a tile share each read of a key. Many more would crowd the first-level cache.
_QUERIES_PER_TILE = 16
# Up to this many tokens, each is a tile of its own, so that every thread gets some.
_FEW_TOKENS = 16
# For each feature, in cheap elements. Every store misses the processor's caches.
_APPEND_COST = 32


class AttendToCaches:
    name = "cached attention"

    def __init__(self, node: Node, form: CachedAttention, context: Context) -> None:
        self._context, self._form = context, form
        cache = CacheSpec(dtype_of(node), form.shared_heads, form.depth, form.features)
        if form.axes is None:
            cache = replace(
                cache,
                grouped=Settings.of(node),
                has_position_ids=bool(node.optional_input(Input.POSITION_IDS)),
                has_query_seqlens=bool(node.optional_input(Input.QUERY_SEQLENS)),
            )
        group = form.heads // form.shared_heads
        self._spec = AttendCached(
            cache,
            group,
            most_tokens=max(2, _QUERIES_PER_TILE // group),
            scores=RowExpression.of(replace(form.scores, stored=Check.NONE), node),
            masked=form.scores.stored is Check.MASKED,
            zero_nan_rows=form.zero_nan_rows,
            has_head_sink=form.axes is None and bool(node.optional_input(Input.HEAD_SINK)),
        )
        self._append = context.compile(Append(cache))
        self._attend = context.compile(self._spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        form, spec = self._form, self._spec
        past, present = inputs[Input.PAST_KEY], outputs[1]
        assert past is not None and present is not None
        tensors = self._flat_heads(inputs) if form.axes is None else self._heads(inputs, outputs)
        if tensors is None:
            return None
        length, (output, query, key, value) = tensors
        batch, tokens, columns = past[0], past[0] * length, present[2]
        if form.axes is None and spec.scores.operands:
            columns = (inputs[Input.ATTENTION_BIAS] or ())[3]
        operands = spec.scores.bind(inputs, (batch, form.heads, length, columns), columns)
        if operands is None:
            return None

        def optional(index: Input) -> Ref:
            return Ref.input(index) if form.axes is None else Ref.null()

        rotates = spec.cache.grouped and spec.cache.grouped.rotary
        rotary_positions, rotated_pairs = (inputs[Input.COS_CACHE] or ()) if rotates else (0, 0)
        cache = partial(
            CacheArguments,
            keys=Ref.output(1),
            values=Ref.output(2),
            tokens=tokens,
            length=length,
            past=past[2],
            present=present[2],
            seqlens_k=optional(Input.SEQLENS_K),
            total_sequence_length=optional(Input.TOTAL_SEQUENCE_LENGTH),
            query_seqlens=optional(Input.QUERY_SEQLENS),
            position_ids=optional(Input.POSITION_IDS),
            cos=optional(Input.COS_CACHE),
            sin=optional(Input.SIN_CACHE),
            rotary_positions=rotary_positions,
            rotated_pairs=rotated_pairs,
        )
        tiles, per_tile = self._context.split(tokens, _APPEND_COST * form.shared_heads * form.depth)
        append = AppendArguments(cache=cache(per_tile=per_tile), key=key, value=value)
        per_tile = pick(tokens <= _FEW_TOKENS, 1, spec.most_tokens)
        blocks = -(-tokens // per_tile)
        attend = AttendArguments(
            cache=cache(per_tile=per_tile),
            query=query,
            output=output,
            token_blocks=blocks,
            head_sink=optional(Input.HEAD_SINK),
            score_operands=operands,
        )
        return CpuLaunch(
            [
                self._append.phase(tiles, append),
                self._attend.phase(form.shared_heads * blocks, attend),
            ],
            thread_bytes=4 * spec.query_floats * spec.most_tokens * spec.group,
            explain=explain_fault,
        )

    def _flat_heads(self, inputs: Shapes) -> tuple[int, list[TokenHeads]] | None:
        """The tokens in a row, and the output, query, key and value of GroupQueryAttention."""
        form, (_, length, hidden) = self._form, inputs[0] or ()
        if not length:
            return None
        widths = [form.heads * form.depth, hidden, *[form.shared_heads * form.depth] * 2]
        starts = [Ref.output(), *map(Ref.input, range(3))]
        if inputs[Input.KEY] is None:
            itemsize = self._spec.cache.dtype.itemsize
            starts[2:] = [Ref.input(0, (widths[0] + n * widths[2]) * itemsize) for n in range(2)]
            widths[2:] = hidden, hidden
        return length, [
            TokenHeads(
                start=start, row_stride=length * width, head_stride=form.depth, token_stride=width
            )
            for start, width in zip(starts, widths, strict=True)
        ]

    def _heads(self, inputs: Shapes, outputs: Shapes) -> tuple[int, list[TokenHeads]] | None:
        """The same for a fusion, whose tensors have their axes in any order."""
        shapes: list[Sizes] = [shape or () for shape in (outputs[0], *inputs[:3])]
        starts = [Ref.output(), *map(Ref.input, range(3))]
        batch, length = (inputs[Input.PAST_KEY] or ())[0], None
        tensors = []
        for start, shape, heads in zip(starts, shapes, self._form.axes or (), strict=True):
            rows, _, tokens, _ = (shape[axis] for axis in heads.axes)
            length = tokens if length is None else length
            if rows != batch or tokens != length or not length:
                return None
            row, head, token = (math.prod(shape[axis + 1 :]) for axis in heads.axes[:3])
            tensors.append(
                TokenHeads(start=start, row_stride=row, head_stride=head, token_stride=token)
            )
        assert length is not None
        return length, tensors


def supports(node: Node) -> bool:
    form = node.form
    if not isinstance(form, CachedAttention):
        return False
    dtypes = {value.dtype for value in (*node.inputs[:5], *node.outputs) if value}
    return (
        len(dtypes) == 1
        and {*dtypes, form.scores.dtype} <= SINGLE_OR_HALF
        and supports_expression(form.scores)
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> AttendToCaches:
    assert isinstance(node.form, CachedAttention)
    return AttendToCaches(node, node.form, context)
