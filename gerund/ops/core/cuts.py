"""What cut rules share. A rule lists the ways in which a node can work on slices of its inputs."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from gerund.graph import Node, Shape
from gerund.ops.core.operator import Cut, CutRule, Operand

# From `aligned_axis`: only the request tells whether the operand broadcasts along the axis, so no
# cut is safe.
UNDECIDED = -1


def aligned_axis(operand: Shape, result: Shape, axis: int) -> int | None:
    """The operand's axis that runs along the result's `axis`; None if it is broadcast there."""
    own = axis - len(result) + len(operand)
    if own < 0 or operand[own] == 1:
        return None
    return own if operand[own] == result[axis] else UNDECIDED


def broadcast_cuts(node: Node, *inputs: Operand | None) -> Iterator[Cut]:
    shape = result_shape(node)
    for axis in range(len(shape)):
        axes = tuple(operand and aligned_axis(operand.shape, shape, axis) for operand in inputs)
        if UNDECIDED not in axes:
            yield Cut(axes, axis)


def along_other_axes(mixed: Callable[..., Container[int]]) -> CutRule:
    """For an operator whose first input and outputs correspond, except on the `mixed` axes."""

    def rule(node: Node, x: Operand, *others: Operand | None) -> Iterator[Cut]:
        axes = mixed(node, x, *others)
        return (Cut((axis,), axis) for axis in range(len(x.shape)) if axis not in axes)

    return rule


def by_batch(node: Node, *inputs: Operand | None) -> Sequence[Cut]:
    return [Cut((0,), 0)]


def leading_cuts(node: Node, *inputs: Operand | None) -> Iterator[Cut]:
    """By the batch, for an operator whose every input has that as its first axis."""
    batch = result_shape(node)[0]
    if all(operand is None or operand.shape[:1] == (batch,) for operand in inputs):
        yield Cut(tuple(operand and 0 for operand in inputs), 0)


def result_shape(node: Node) -> Shape:
    shape = next(value.shape for value in node.outputs if value)
    assert shape is not None, "rules are asked only about nodes of known rank"
    return shape


def is_single(operand: Any) -> bool:
    return operand is None or all(dim == 1 for dim in operand.shape)
