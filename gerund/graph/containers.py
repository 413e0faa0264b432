"""Sequences and optionals.

While a graph runs, a container is a vector of its items, which are arrays; an optional has one item
or none. Its dtype has one field, of objects, whose name spells the type: `sequence of float32`. So
control flow, and whatever else only passes values on, needs no case for it.

In a graph, a container's shape is its length followed by the shape of an item. That is None unless
all items are known to have one rank.
"""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import numpy as np

from gerund.graph.dtypes import Array, DType, dtype_name, dtype_named
from gerund.graph.ir import Value

Kind: TypeAlias = Literal["sequence", "optional"]

# The shape of a container that is known to be empty, which goes with items of any rank.
EMPTY = (0,)


def container_of(kind: Kind, item: DType) -> DType:
    return np.dtype([(f"{kind} of {dtype_name(item)}", object)])


def kind_of(dtype: DType | None) -> str | None:
    """`sequence` or `optional`; None for a tensor."""
    return dtype.names[0].partition(" of ")[0] if dtype is not None and dtype.names else None


def item_dtype(container: DType) -> DType:
    name = dtype_name(container).partition(" of ")[2]
    return np.dtype([(name, object)]) if " of " in name else dtype_named(name)


def is_container(value: Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.names is not None


def is_known_empty(value: Value) -> bool:
    return value.shape == EMPTY and is_container(value)


def holding(dtype: DType, items: Iterable[Array]) -> Array:
    """The container of that type with these items."""
    listed = np.fromiter(items, object)
    container = np.empty(len(listed), dtype)
    container[dtype_name(dtype)] = listed
    return container


def items_of(container: Array) -> list[Array]:
    items: list[Array] = container[dtype_name(container.dtype)].tolist()
    return items
