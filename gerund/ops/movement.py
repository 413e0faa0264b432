"""Operators that copy elements to other places in a regular pattern."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np

from gerund.graph import Array, Dim, Node, Shape, Symbol, format_shape, is_static
from gerund.graph.dims import any_integer, is_nonnegative
from gerund.graph.dtypes import INT64
from gerund.graph.traced import least, most, pick
from gerund.ops.core.cuts import UNDECIDED, aligned_axis, along_other_axes, result_shape
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    agreed,
    axis_of,
    broadcast,
    capped,
    content,
    differ,
    exact_quotient,
    moving,
    normal_axes,
    operands,
    replaced,
    required,
    sizes_of,
    static,
    typed,
    unknown_shape,
    vector,
)

# Exporters write "to the end" as the largest int32 or int64.
_END = 2**31 - 1


def permutation(node: Node, rank: int) -> tuple[int, ...]:
    """Transpose's input axis for each output axis."""
    perm = tuple(node.attrs.get("perm", range(rank - 1, -1, -1)))
    if sorted(perm) != list(range(rank)):
        raise ValueError(f"perm {list(perm)} is no permutation of {rank} axes")
    return perm


def _transpose_shape(node: Node, x: Operand) -> Shape:
    return tuple(x.shape[axis] for axis in permutation(node, len(x.shape)))


def _transpose(node: Node, x: Array) -> Array:
    return x.transpose(permutation(node, x.ndim))


def _concat_shape(node: Node, first: Operand, *others: Operand) -> Shape:
    required(node, "axis")
    axis = axis_of(node, len(first.shape))
    dims = list(first.shape)
    for other in others:
        if len(other.shape) != len(dims):
            raise ValueError(
                f"{format_shape(first.shape)} and {format_shape(other.shape)} differ in rank"
            )
        for i, dim in enumerate(other.shape):
            if i == axis:
                dims[i] += dim
            elif dim != dims[i]:
                dims[i] = agreed(dims[i], dim, f"the inputs' sizes on axis {i}")
    return tuple(dims)


def _concat(node: Node, *inputs: Array) -> Array:
    return np.concatenate(inputs, node.attrs["axis"])


def _concat_dims(node: Node, *inputs: Operand) -> Array:
    """The known sizes in a shape stay known beside those that are not."""
    if node.output.dtype != INT64 or all(x.value is None for x in inputs):
        return _concat(node, *map(content, inputs))
    return _concat(node, *(_opaque(x.shape) if x.value is None else content(x) for x in inputs))


def _opaque(shape: Shape) -> Array:
    elements = [any_integer(Symbol.unknown()) for _ in range(math.prod(static(shape)))]
    return np.array(elements, object).reshape(static(shape))


def split_sizes(node: Node, x: Operand, split: Operand | None = None) -> Shape:
    """The size of each of Split's outputs along its axis."""
    size, parts = x.shape[axis_of(node, len(x.shape))], len(node.outputs)
    sizes: Sequence[Dim] | None = vector(split, "split") if split else node.attrs.get("split")
    if not sizes:
        if "num_outputs" not in node.attrs:
            return (exact_quotient(size, parts, "the axis"),) * parts
        agreed(node.attrs["num_outputs"], parts, "num_outputs and the number of outputs")
        each = (size + parts - 1) // parts
        sizes = [each] * (parts - 1) + [size - each * (parts - 1)]
    if len(sizes) != parts or differ(sum(sizes), size):
        raise ValueError(f"cannot split a size of {size} as {list(sizes)} for {parts} outputs")
    return sizes_of(sizes)


def _split_shape(node: Node, x: Operand, split: Operand | None = None) -> list[Shape]:
    axis = axis_of(node, len(x.shape))
    return [replaced(x.shape, axis, size) for size in split_sizes(node, x, split)]


def _split(node: Node, x: Array, split: Array | None = None) -> list[Array]:
    ends = list(accumulate(static(split_sizes(node, *operands(x, split)))))
    return np.split(x, ends[:-1], axis_of(node, x.ndim))


def _slice_bounds(
    node: Node,
    x: Operand,
    starts: Operand | None = None,
    ends: Operand | None = None,
    axes: Operand | None = None,
    steps: Operand | None = None,
) -> dict[int, tuple[Dim, Dim, Dim]]:
    if starts and ends:
        first, last = vector(starts, "starts"), vector(ends, "ends")
        listed = axes.integers() if axes else range(len(first))
    else:
        first, last = required(node, "starts"), required(node, "ends")
        listed = node.attrs.get("axes", range(len(first)))
    strides = vector(steps, "steps") if steps else [1] * len(first)
    if not len(first) == len(last) == len(listed) == len(strides):
        lengths = f"{len(first)}, {len(last)}, {len(listed)} and {len(strides)}"
        raise ValueError(f"starts, ends, axes and steps differ in length: {lengths}")
    if 0 in strides:
        raise ValueError(f"a step is 0, in steps {format_shape(tuple(strides))}")
    bounds = zip(first, last, strides, strict=True)
    return dict(zip(normal_axes(listed, len(x.shape)), bounds, strict=True))


class Span(NamedTuple):
    """The positions that Slice keeps along one axis. Unlike a range, it can hold traced sizes."""

    start: int
    step: int
    size: int


def _clamped_span(size: int, start: int, end: int, step: int) -> Span:
    start, end = start + size * (start < 0), end + size * (end < 0)
    if step > 0:
        start, end = least(most(start, 0), size), least(most(end, 0), size)
    else:
        start, end = least(most(start, 0), size - 1), least(most(end, -1), size - 1)
    count = most(-((start - end) // step), 0)
    # A lone element may come with a step too large to multiply by a stride.
    return Span(pick(count > 0, start, 0), 1 if step == 1 or count < 2 else step, count)


def slice_spans(node: Node, x: Operand, *bounds: Operand | None) -> list[Span]:
    """For every axis, the input positions that Slice keeps."""
    sizes = static(x.shape)
    spans = [Span(0, 1, size) for size in sizes]
    for axis, bound in _slice_bounds(node, x, *bounds).items():
        spans[axis] = _clamped_span(sizes[axis], *static(bound))
    return spans


def slice_ranges(node: Node, x: Operand, *bounds: Operand | None) -> list[range]:
    spans = slice_spans(node, x, *bounds)
    return [range(start, start + step * size, step) for start, step, size in spans]


def _slice_size(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if is_static((size, start, end, step)):
        return _clamped_span(*static((size, start, end, step))).size
    if isinstance(step, int) and step > 0:
        end = size if isinstance(end, int) and end >= _END else end
        is_whole = start == 0 and end == size
        if is_whole or all(map(is_nonnegative, (start, end - start, size - end))):
            return (end - start + step - 1) // step
        if start == 0 and step == 1 and isinstance(size, int) and is_nonnegative(end):
            return capped(cast(Symbol, end), size)
    if start == step == -1 and isinstance(end, int) and end <= -_END:
        return size
    return Symbol.derived("slice", size, start, end, step)


def _slice_shape(node: Node, x: Operand, *bounds: Operand | None) -> Shape:
    if len(bounds) > 2 and bounds[2] and bounds[2].value is None:
        return unknown_shape(len(x.shape))
    dims = list(x.shape)
    for axis, bound in _slice_bounds(node, x, *bounds).items():
        dims[axis] = _slice_size(dims[axis], *bound)
    return tuple(dims)


def _slice(node: Node, x: Array, *bounds: Array | None) -> Array:
    ranges = slice_ranges(node, *operands(x, *bounds))
    return x[(*(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges), ...)]


def _expand_shape(node: Node, x: Operand, target: Operand) -> Shape:
    return broadcast(x.shape, sizes_of(vector(target, "the new shape")))


def _expand(node: Node, x: Array, target: Array) -> Array:
    return np.broadcast_to(x, static(_expand_shape(node, *operands(x, target))))


def _tile_shape(node: Node, x: Operand, repeats: Operand) -> Shape:
    counts = vector(repeats, "repeats")
    if len(counts) != len(x.shape):
        shape = format_shape(x.shape)
        raise ValueError(f"repeats has {len(counts)} entries; {shape} needs one for each axis")
    return tuple(dim * count for dim, count in zip(x.shape, sizes_of(counts), strict=True))


def _transpose_cuts(node: Node, x: Operand) -> Iterator[Cut]:
    return (Cut((old,), new) for new, old in enumerate(permutation(node, len(x.shape))))


def _concat_cuts(node: Node, *inputs: Operand) -> Iterator[Cut]:
    rank = len(inputs[0].shape)
    return (Cut((axis,) * len(inputs), axis) for axis in range(rank) if axis != axis_of(node, rank))


def _expand_cuts(node: Node, x: Operand, target: Operand) -> Iterator[Cut]:
    shape = result_shape(node)
    for axis in range(len(shape)):
        if (own := aligned_axis(x.shape, shape, axis)) != UNDECIDED:
            yield Cut((own,), axis, shape_input=1)


def _repeated_axes(node: Node, x: Operand, repeats: Operand) -> list[int]:
    return [axis for axis, count in enumerate(repeats.elements()) if count != 1]


OPERATORS = (
    Operator(
        "Transpose",
        _transpose_shape,
        _transpose,
        symbolic=moving(_transpose),
        moves_data=True,
        cut=_transpose_cuts,
    ),
    Operator(
        "Concat",
        _concat_shape,
        _concat,
        typed(),
        extends=((0, 0),),
        symbolic=_concat_dims,
        cut=_concat_cuts,
        moves_data=True,
    ),
    Operator(
        "Split",
        _split_shape,
        _split,
        typed(indices=(1,)),
        (1,),
        moves_data=True,
        cut=along_other_axes(lambda node, x, *_: [axis_of(node, len(x.shape))]),
    ),
    Operator(
        "Slice",
        _slice_shape,
        _slice,
        typed(indices=(1, 2, 3, 4)),
        (1, 2, 3, 4),
        moving(_slice),
        cut=along_other_axes(_slice_bounds),
        moves_data=True,
    ),
    Operator(
        "Expand",
        _expand_shape,
        _expand,
        typed(indices=(1,)),
        (1,),
        moving(_expand),
        cut=_expand_cuts,
        moves_data=True,
    ),
    Operator(
        "Tile",
        _tile_shape,
        lambda node, x, repeats: np.tile(x, repeats.tolist()),
        typed(indices=(1,)),
        (1,),
        cut=along_other_axes(_repeated_axes),
    ),
)
