"""Pad, which also crops where an amount is negative."""

from typing import Any

import numpy as np

from gerund.graph import Array, Dim, DType, Node, Shape, Symbol
from gerund.ops.core.cuts import along_other_axes
from gerund.ops.core.operator import Operand, Operator
from gerund.ops.core.rules import (
    choice,
    expect_single,
    normal_axes,
    operands,
    required,
    sizes_of,
    static,
    typed,
    unknown_shape,
    vector,
    zero_of,
)


def pad_mode(node: Node) -> str:
    return choice(node, "mode", "constant", "reflect", "edge", "wrap")


def default_fill(node: Node, dtype: DType) -> Array:
    """The constant of a node that has no input for it."""
    with np.errstate(all="ignore"):
        return np.asarray(node.attrs.get("value", 0)).astype(dtype)


def _amounts(
    node: Node, rank: int, pads: Operand | None, axes: Operand | None
) -> list[tuple[Dim, Dim]]:
    listed = vector(pads, "pads") if pads else required(node, "pads")
    chosen = normal_axes(axes.integers(), rank) if axes else range(rank)
    if len(listed) != 2 * len(chosen):
        raise ValueError(f"pads has {len(listed)} entries for {len(chosen)} axes")
    amounts: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    for i, axis in enumerate(chosen):
        amounts[axis] = listed[i], listed[i + len(chosen)]
    return amounts


def pad_amounts(
    node: Node,
    x: Operand,
    pads: Operand | None = None,
    value: Operand | None = None,
    axes: Operand | None = None,
) -> list[tuple[int, int]]:
    """What is added before and after each axis. Cropping comes first, then padding."""
    return [(begin, end) for begin, end in map(static, _amounts(node, len(x.shape), pads, axes))]


def _pad_shape(
    node: Node,
    x: Operand,
    pads: Operand | None = None,
    value: Operand | None = None,
    axes: Operand | None = None,
) -> Shape:
    mode = pad_mode(node)
    expect_single(value, "the constant value")
    if axes and axes.value is None:
        return unknown_shape(len(x.shape))
    dims = []
    for size, (begin, end) in zip(x.shape, _amounts(node, len(x.shape), pads, axes), strict=True):
        dims.append(size + begin + end)
        if pads and pads.value is None:
            dims[-1] = Symbol.unknown()
        known = isinstance(size, int) and isinstance(begin, int) and isinstance(end, int)
        if known and mode != "constant" and size + min(begin, 0) + min(end, 0) <= 0 < dims[-1]:
            raise ValueError(f"an empty axis cannot be padded in mode {mode}")
    return sizes_of(dims)


def _pad(
    node: Node,
    x: Array,
    pads: Array | None = None,
    value: Array | None = None,
    axes: Array | None = None,
) -> Array:
    amounts = pad_amounts(node, *operands(x, pads, value, axes))
    shape = [size + begin + end for size, (begin, end) in zip(x.shape, amounts, strict=True)]
    kept = [
        slice(max(-begin, 0), max(size + min(end, 0), 0))
        for size, (begin, end) in zip(x.shape, amounts, strict=True)
    ]
    x = x[tuple(kept)]
    mode: Any = pad_mode(node)
    if mode != "constant" and x.ndim and x.size:
        return np.asarray(np.pad(x, np.maximum(amounts, 0), mode))
    fill = node.attrs.get("value", zero_of(x.dtype)) if value is None else value.reshape(())
    result = np.full(shape, fill, x.dtype)
    if x.size:
        starts = [max(begin, 0) for begin, _ in amounts]
        result[tuple(slice(s, s + size) for s, size in zip(starts, x.shape, strict=True))] = x
    return result


def _padded_axes(
    node: Node,
    x: Operand,
    pads: Operand | None = None,
    value: Operand | None = None,
    axes: Operand | None = None,
) -> list[int]:
    amounts = _amounts(node, len(x.shape), pads, axes)
    return [axis for axis, amount in enumerate(amounts) if amount != (0, 0)]


OPERATORS = (
    Operator(
        "Pad", _pad_shape, _pad, typed(indices=(1, 3)), (1, 3), cut=along_other_axes(_padded_axes)
    ),
)
