"""Operators that read or change only a tensor's shape."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from gerund.graph import Array, Dim, Node, NotStatic, Shape, Symbol, format_shape
from gerund.graph.dtypes import INT64
from gerund.ops.core.cuts import result_shape
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    differ,
    moving,
    normal_axes,
    normal_axis,
    operands,
    required,
    same_shape,
    sizes_of,
    typed,
    unknown_shape,
    vector,
)


def _reshape_shape(node: Node, x: Operand, target: Operand) -> Shape:
    asked = vector(target, "the new shape")
    dims = list(asked)
    for axis, dim in enumerate(asked):
        if isinstance(dim, Symbol) and not dim.is_nonnegative:
            dims[axis] = Symbol.unknown()
        elif dim == 0 and not node.attrs.get("allowzero", 0):
            if axis >= len(x.shape):
                raise ValueError(
                    f"the 0 in {format_shape(asked)} copies the size of axis {axis}, "
                    f"but {format_shape(x.shape)} has no axis {axis}"
                )
            dims[axis] = x.shape[axis]
    size = _count(x.shape)
    if -1 in dims:
        axis = dims.index(-1)
        rest = _count(sizes_of(dims[:axis] + dims[axis + 1 :]))
        if rest == 0:
            raise ValueError(f"the -1 in {format_shape(asked)} is ambiguous beside a size of 0")
        others = dims[:axis] + dims[axis + 1 :]
        dims[axis] = _remainder(x.shape, others) if isinstance(rest, Symbol) else size // rest
    if differ(size, _count(dims)):
        raise ValueError(f"cannot reshape {format_shape(x.shape)} to {format_shape(asked)}")
    return sizes_of(dims)


def _remainder(shape: Shape, others: Sequence[Dim]) -> Dim:
    """What a -1 stands for. It does not depend on the sizes that both sides have."""
    old, new = Counter(shape), Counter(others)
    return _count([*(old - new).elements()]) // _count([*(new - old).elements()])


def _count(dims: Sequence[Any]) -> Dim:
    count: Dim = math.prod(dims)
    return count


def _flatten_shape(node: Node, x: Operand) -> Shape:
    axis = node.attrs.get("axis", 1)
    if axis != len(x.shape):
        axis = normal_axis(axis, len(x.shape))
    return _count(x.shape[:axis]), _count(x.shape[axis:])


def _squeeze_shape(node: Node, x: Operand, axes: Operand | None = None) -> Shape:
    if axes and axes.value is None and axes.shape != (0,):
        return unknown_shape(len(x.shape) - len(axes.elements()))
    listed = axes.integers() if axes else node.attrs.get("axes")
    if not listed:
        if any(isinstance(dim, Symbol) for dim in x.shape):
            raise NotStatic
        return tuple(dim for dim in x.shape if dim != 1)
    dropped = normal_axes(listed, len(x.shape))
    for axis in dropped:
        if differ(x.shape[axis], 1):
            raise ValueError(f"axis {axis} of {format_shape(x.shape)} is not of size 1")
    return tuple(dim for axis, dim in enumerate(x.shape) if axis not in dropped)


def _unsqueeze_shape(node: Node, x: Operand, axes: Operand | None = None) -> Shape:
    if axes and axes.value is None:
        return unknown_shape(len(x.shape) + len(axes.elements()))
    if axes:
        listed = axes.integers()
    else:
        listed = [node.attrs["axis"]] if "axis" in node.attrs else required(node, "axes")
    dims = list(x.shape)
    for axis in sorted(normal_axes(listed, len(dims) + len(listed))):
        dims.insert(axis, 1)
    return tuple(dims)


def _view_cuts(node: Node, x: Operand, *others: Operand | None) -> Iterator[Cut]:
    """A cut goes through a reshape between two axes if as many elements lie before each."""
    if node.op_type == "Squeeze" and not (any(others) or node.attrs.get("axes")):
        # A Squeeze without axes would also drop the axis of a part that happens to have one row.
        return
    shape, stated = result_shape(node), 1 if node.op_type == "Reshape" else None
    for old, new in product(range(len(x.shape)), range(len(shape))):
        if _count(x.shape[:old]) == _count(shape[:new]):
            yield Cut((old,), new, shape_input=stated)


def _view(name: str, shape: Callable[..., Any], needs: tuple[int, ...] = ()) -> Operator:
    def kernel(node: Node, x: Array, *others: Array | None) -> Array:
        return x.reshape(shape(node, *operands(x, *others)))

    return Operator(
        name, shape, kernel, typed(indices=needs), needs, moving(kernel), view=True, cut=_view_cuts
    )


def _listed_dims(node: Node, x: Operand | Array) -> Shape:
    return x.shape[node.attrs.get("start", 0) : node.attrs.get("end")]


OPERATORS = (
    _view("Reshape", _reshape_shape, (1,)),
    _view("Flatten", _flatten_shape),
    _view("Squeeze", _squeeze_shape, (1,)),
    _view("Unsqueeze", _unsqueeze_shape, (1,)),
    _view("ExpandDims", _unsqueeze_shape, (1,)),
    _view("Identity", same_shape),
    _view("StopGradient", same_shape),
    _view("PreventGradient", same_shape),
    Operator(
        "Shape",
        lambda node, x: (len(_listed_dims(node, x)),),
        lambda node, x: np.array(_listed_dims(node, x), INT64),
        typed(result=INT64),
        symbolic=lambda node, x: np.array(_listed_dims(node, x), object),
        moves_data=True,
    ),
    Operator(
        "Size",
        lambda node, x: (),
        lambda node, x: np.array(x.size, INT64),
        typed(result=INT64),
        symbolic=lambda node, x: np.array(_count(x.shape), object),
        moves_data=True,
    ),
)
