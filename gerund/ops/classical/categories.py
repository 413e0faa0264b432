"""Operators that look categories up in a table."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from gerund.graph import Array, DType, Graph, Node, Shape
from gerund.graph.dtypes import FLOAT32, INT64, STRING, dtype_name
from gerund.ops.classical.attributes import DOMAIN, FEATURE_TYPES, class_labels, listed
from gerund.ops.classical.predictors import by_rows
from gerund.ops.core.cuts import along_other_axes
from gerund.ops.core.decoding import once_per_node
from gerund.ops.core.operator import Operand, Operator, dtype_of
from gerund.ops.core.rules import common_dtype, differ, operands, same_shape

# The types that attributes can list, as their names spell them.
_KINDS = (("string", STRING), ("int64", INT64), ("float", FLOAT32))


class _Index:
    """Finds where elements are among the keys."""

    def __init__(self, keys: Array, *, last_wins: bool = True, nan_matches: bool = False) -> None:
        self.count = len(keys)
        pairs = list(zip(keys.tolist(), range(len(keys)), strict=True))
        self._places: Mapping[Any, int] = dict(pairs if last_wins else reversed(pairs))
        nans = (place for key, place in pairs if key != key and nan_matches)
        self._nan_place = next(nans, self.count)

    def places(self, x: Array) -> Array:
        """`count` for an element that is no key."""
        found = map(self._places.get, x.ravel().tolist(), repeat(self.count))
        places = np.fromiter(found, np.intp, x.size).reshape(x.shape)
        return np.where(np.isnan(x), self._nan_place, places) if x.dtype.kind == "f" else places


class _Table(NamedTuple):
    keys: _Index
    # One for each key, and then the default.
    values: Array


def _typed_list(node: Node, role: str) -> Array:
    if f"{role}_tensor" in node.attrs:
        return np.asarray(node.attrs[f"{role}_tensor"]).ravel()
    for kind, dtype in _KINDS:
        if f"{role}_{kind}s" in node.attrs:
            return listed(node, f"{role}_{kind}s", dtype)
    raise ValueError(f"it has no {role}")


def _default(node: Node, dtype: DType) -> Array:
    if "default_tensor" in node.attrs:
        return listed(node, "default_tensor", dtype, 1)
    kind = next((kind for kind, listed_type in _KINDS if listed_type == dtype), None)
    usual = "_Unused" if dtype == STRING else -0.0 if dtype.kind == "f" else -1
    return np.array([node.attrs.get(f"default_{kind}", usual)]).astype(dtype)


@once_per_node
def _table_of(node: Node) -> _Table:
    dtype = dtype_of(node)
    is_two_way = node.op_type == "CategoryMapper" or node.opset < 2
    if is_two_way:
        is_mapper = node.op_type == "CategoryMapper"
        names = listed(node, "cats_strings" if is_mapper else "classes_strings", STRING)
        numbers = listed(node, "cats_int64s", INT64) if is_mapper else np.arange(len(names))
        keys, values = (names, numbers) if dtype == STRING else (numbers, names)
    else:
        keys, values = _typed_list(node, "keys"), _typed_list(node, "values")
    if keys.dtype != dtype or len(keys) != len(values):
        given = f"{len(keys)} keys of {dtype_name(keys.dtype)} and {len(values)} values"
        raise ValueError(f"it has {given}, for an input of {dtype_name(dtype)}")
    index = _Index(keys, last_wins=is_two_way, nan_matches=node.opset >= 4)
    return _Table(index, np.concatenate([values, _default(node, values.dtype)]))


def _map(node: Node, x: Array) -> Array:
    keys, values = _table_of(node)
    return values[keys.places(x).ravel()].reshape(x.shape)


@once_per_node
def _categories_of(node: Node) -> _Index:
    is_text = common_dtype(node, allowed=FEATURE_TYPES | {STRING}) == STRING
    name, dtype = ("cats_strings", STRING) if is_text else ("cats_int64s", INT64)
    if not len(categories := listed(node, name, dtype)):
        raise ValueError(f"an input of {dtype_name(dtype_of(node))} needs {name}")
    return _Index(categories)


def _one_hot_dtype(node: Node) -> DType:
    _categories_of(node)
    return FLOAT32


def _one_hot(node: Node, x: Array) -> Array:
    categories = _categories_of(node)
    places = categories.places(x if x.dtype == STRING else x.astype(INT64)).ravel()
    known = places < categories.count
    if not node.attrs.get("zeros", 1) and not known.all():
        raise ValueError(f"{x.item(known.argmin())!r:.200} is not one of its categories")
    result = np.zeros((x.size, categories.count), FLOAT32)
    result[known, places[known]] = 1
    return result.reshape(*x.shape, categories.count)


def _zipped_dtype(node: Node) -> DType:
    class_labels(node)
    return common_dtype(node, allowed=frozenset({FLOAT32}))


def _zipped_shape(node: Node, x: Operand) -> Shape:
    classes = len(class_labels(node))
    if len(x.shape) not in (1, 2):
        raise ValueError(f"its input has rank {len(x.shape)}, but needs rank 1 or 2")
    if differ(x.shape[-1], classes):
        raise ValueError(f"a row has {x.shape[-1]} scores for {classes} classes")
    return (1, *x.shape)[-2], classes


def _zip(node: Node, x: Array) -> Array:
    _zipped_shape(node, *operands(x))
    return np.atleast_2d(x)


def output_classes(graph: Graph) -> dict[str, list[int] | list[str]]:
    """For each output that a ZipMap makes, the class of each column."""
    classes = {}
    for name, value in graph.outputs.items():
        node = value.producer
        while node and node.op_type == "Identity":
            node = node.input(0).producer
        if node and (node.domain, node.op_type) == (DOMAIN, "ZipMap"):
            classes[name] = class_labels(node).tolist()
    return classes


_ALONG_ANY_AXIS = along_other_axes(lambda node, x: ())

OPERATORS = (
    *(
        Operator(
            name,
            same_shape,
            _map,
            lambda node: _table_of(node).values.dtype,
            cut=_ALONG_ANY_AXIS,
            domain=DOMAIN,
        )
        for name in ("CategoryMapper", "LabelEncoder")
    ),
    Operator(
        "OneHotEncoder",
        lambda node, x: (*x.shape, _categories_of(node).count),
        _one_hot,
        _one_hot_dtype,
        cut=_ALONG_ANY_AXIS,
        domain=DOMAIN,
    ),
    Operator("ZipMap", _zipped_shape, _zip, _zipped_dtype, view=True, cut=by_rows, domain=DOMAIN),
)
