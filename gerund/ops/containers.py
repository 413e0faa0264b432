"""Operators on sequences and optionals. Their shape rules tell ranks, and run only on symbols."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, DType, Node, NotStatic, Shape, Value
from gerund.graph.containers import (
    EMPTY,
    container_of,
    holding,
    is_known_empty,
    item_dtype,
    items_of,
    kind_of,
)
from gerund.graph.dtypes import BOOL, FLOAT32, INT64, dtype_name, from_onnx
from gerund.ops.core.operator import DTypeRule, Operator, dtype_of
from gerund.ops.core.rules import axis_of, common_dtype, required, unknown_shape


def _expect(node: Node, index: int, *kinds: str | None) -> DType:
    """The type of an input, which is a container of one of these kinds, or for None a tensor."""
    dtype = dtype_of(node, index)
    if kind_of(dtype) not in kinds:
        raise GerundError(
            Code.INVALID_MODEL, f"{node}: input {index} cannot be {dtype_name(dtype)}"
        )
    return dtype


def _sequence_dtype(node: Node) -> DType:
    return _expect(node, 0, "sequence")


def _element_dtype(node: Node) -> DType:
    return item_dtype(_sequence_dtype(node))


def _length_dtype(node: Node) -> DType:
    _sequence_dtype(node)
    return INT64


def _empty_dtype(node: Node) -> DType:
    element = from_onnx(node.attrs["dtype"]) if "dtype" in node.attrs else FLOAT32
    return container_of("sequence", element)


def _constructed_dtype(node: Node) -> DType:
    common_dtype(node)
    return _split_dtype(node)


def _split_dtype(node: Node) -> DType:
    return container_of("sequence", _expect(node, 0, None))


def _inserted_dtype(node: Node) -> DType:
    if (tensor := dtype_of(node, 1)) != _element_dtype(node):
        message = f"{node}: a {dtype_name(dtype_of(node))} cannot take {dtype_name(tensor)}"
        raise GerundError(Code.INVALID_MODEL, message)
    return dtype_of(node)


def _optional_dtype(node: Node) -> DType:
    if node.optional_input(0):
        return container_of("optional", _expect(node, 0, None, "sequence"))
    # The importer spells ONNX's `type` attribute as these two.
    item = from_onnx(required(node, "element_type"))
    item = container_of("sequence", item) if node.attrs.get("of_sequence") else item
    return container_of("optional", item)


def _content_dtype(node: Node) -> DType:
    dtype = dtype_of(node)
    return item_dtype(dtype) if kind_of(dtype) == "optional" else dtype


def _rank(value: Value) -> int:
    if value.rank is None or is_known_empty(value):
        raise NotStatic
    return value.rank


def _shape_for_items(ranks: Iterable[int]) -> Shape:
    rank, *others = set(ranks)
    if others:
        raise NotStatic
    return unknown_shape(1 + rank)


def _inserted_shape(node: Node) -> Shape:
    sequence = node.input(0)
    held = [] if is_known_empty(sequence) else [_rank(sequence) - 1]
    return _shape_for_items([*held, _rank(node.input(1))])


def _optional_shape(node: Node) -> Shape:
    content = node.optional_input(0)
    return _shape_for_items([_rank(content)]) if content else EMPTY


def _content_shape(node: Node) -> Shape:
    return unknown_shape(_rank(node.input(0)) - (kind_of(dtype_of(node)) == "optional"))


def _joined_shape(node: Node) -> Shape:
    return unknown_shape(_rank(node.input(0)) - 1 + bool(node.attrs.get("new_axis")))


def drops_axis(node: Node, split: Value | Array | None) -> bool:
    """Whether the parts of a SplitToSequence lose the axis that was split.

    ONNX says to ignore `keepdims` if `split` is given. ONNX Runtime heeds it if that is a scalar,
    and PyTorch's export of `unbind` relies on that.
    """
    if node.attrs.get("keepdims", 1):
        return False
    if split is not None and split.shape is None:
        raise NotStatic
    return split is None or split.shape == ()


def part_sizes(size: int, split: Array | None) -> list[int]:
    """How SplitToSequence divides an axis."""
    if split is not None and split.ndim:
        sizes: list[int] = split.ravel().tolist()
        if sum(sizes) != size or min(sizes, default=0) < 0:
            raise ValueError(f"cannot split a size of {size} as {sizes}")
        return sizes
    each = 1 if split is None else int(split)
    if each < 1:
        raise ValueError(f"cannot split into parts of size {each}")
    return [min(each, size - start) for start in range(0, size, each)]


def _split_shape(node: Node) -> Shape:
    return _shape_for_items([_rank(node.input(0)) - drops_axis(node, node.optional_input(1))])


def _split(node: Node, x: Array, split: Array | None = None) -> list[Array]:
    axis = axis_of(node, x.ndim)
    parts = np.split(x, list(accumulate(part_sizes(x.shape[axis], split))), axis)[:-1]
    return [part.squeeze(axis) for part in parts] if drops_axis(node, split) else parts


def place_of(position: Array | None, length: int, *, inserting: bool = False) -> int:
    """A position in a sequence, counted from the front. The default is the last possible."""
    last = length if inserting else length - 1
    place = last if position is None else int(position.item())
    if not -length <= place <= last:
        raise IndexError(f"position {place} is outside a sequence of length {length}")
    return place + length if place < 0 else place


def _at(node: Node, sequence: Array, position: Array) -> Any:
    return sequence[place_of(position, len(sequence))][0]


def _insert(node: Node, sequence: Array, x: Array, position: Array | None = None) -> Array:
    place = place_of(position, len(sequence), inserting=True)
    return np.concatenate([sequence[:place], holding(sequence.dtype, [x]), sequence[place:]])


def _erase(node: Node, sequence: Array, position: Array | None = None) -> Array:
    return np.delete(sequence, place_of(position, len(sequence)))


def _join(node: Node, sequence: Array) -> Array:
    join = np.stack if node.attrs.get("new_axis") else np.concatenate
    return np.asarray(join(items_of(sequence), node.attrs["axis"]))


def _has_element(node: Node, x: Array | None = None) -> Array:
    return np.array(x is not None and (kind_of(x.dtype) != "optional" or len(x) > 0))


def _content(node: Node, x: Array) -> Array:
    if not _has_element(node, x):
        raise ValueError("the optional is empty")
    return items_of(x)[0] if kind_of(x.dtype) == "optional" else x


def _collecting(items: Callable[..., Iterable[Array | None]]) -> Callable[..., Array]:
    def kernel(node: Node, *inputs: Array | None) -> Array:
        assert node.output.dtype is not None
        return holding(node.output.dtype, (x for x in items(node, *inputs) if x is not None))

    return kernel


def _operator(
    name: str, shape: Callable[[Node], Shape], kernel: Callable[..., Any], dtype: DTypeRule
) -> Operator:
    return Operator(
        name,
        lambda node, *_: shape(node),
        kernel,
        dtype,
        moves_data=True,
        data_dependent=True,
        takes_containers=True,
    )


_COLLECT_INPUTS = _collecting(lambda node, *inputs: inputs)

OPERATORS = (
    _operator("SequenceEmpty", lambda node: EMPTY, _COLLECT_INPUTS, _empty_dtype),
    _operator(
        "SequenceConstruct",
        lambda node: _shape_for_items(_rank(value) for value in node.inputs if value),
        _COLLECT_INPUTS,
        _constructed_dtype,
    ),
    _operator(
        "SplitToSequence",
        _split_shape,
        _collecting(_split),
        _split_dtype,
    ),
    _operator("SequenceInsert", _inserted_shape, _insert, _inserted_dtype),
    _operator(
        "SequenceErase", lambda node: unknown_shape(_rank(node.input(0))), _erase, _sequence_dtype
    ),
    _operator(
        "SequenceAt", lambda node: unknown_shape(_rank(node.input(0)) - 1), _at, _element_dtype
    ),
    _operator("SequenceLength", lambda node: (), lambda node, x: len(x), _length_dtype),
    _operator("ConcatFromSequence", _joined_shape, _join, _element_dtype),
    _operator("Optional", _optional_shape, _COLLECT_INPUTS, _optional_dtype),
    _operator("OptionalHasElement", lambda node: (), _has_element, lambda node: BOOL),
    _operator("OptionalGetElement", _content_shape, _content, _content_dtype),
)
