"""Reads the long lists in which ai.onnx.ml keeps its parameters."""

import numpy as np

from gerund.graph import Array, DType, Node
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, STRING

DOMAIN = "ai.onnx.ml"
FEATURE_TYPES = frozenset({FLOAT32, FLOAT64, INT32, INT64})

_LONGEST_LIST = 64
_LIST_TYPES = {float: FLOAT32, int: INT64, str: STRING}


def pack_lists(node: Node) -> None:
    """Keep long lists as arrays, which are stored, compared and read many times faster."""
    for name, items in node.attrs.items() if node.domain == DOMAIN else ():
        if isinstance(items, list) and len(items) > _LONGEST_LIST:
            node.attrs[name] = np.array(items, _LIST_TYPES[type(items[0])])


def listed(node: Node, name: str, dtype: DType = FLOAT32, count: int | None = None) -> Array:
    """A list or tensor as a vector, which is empty if the node has none."""
    items = np.asarray(node.attrs.get(f"{name}_as_tensor", node.attrs.get(name, ())), dtype).ravel()
    if count not in (None, len(items)):
        raise ValueError(f"{name} has {len(items)} elements, not {count}")
    return items


def listed_or_zeros(node: Node, name: str, dtype: DType, count: int) -> Array:
    if len(listed(node, name, dtype)):
        return listed(node, name, dtype, count)
    return np.zeros(count, dtype)


def matrix(node: Node, name: str, rows: int) -> Array:
    items = listed(node, name)
    if rows < 1 or not len(items) or len(items) % rows:
        raise ValueError(f"{name} has {len(items)} elements, which do not make {rows} rows")
    return items.reshape(rows, -1)


def check_range(name: str, indices: Array, count: int) -> Array:
    outside = indices[(indices < 0) | (indices >= count)]
    if len(outside):
        raise ValueError(f"{name} holds {outside[0]}, which is not from 0 to {count - 1}")
    return indices


def class_labels(node: Node) -> Array:
    for name, dtype in (("strings", STRING), ("ints", INT64), ("int64s", INT64)):
        if len(labels := listed(node, f"classlabels_{name}", dtype)):
            return labels
    raise ValueError("it has no class labels")
