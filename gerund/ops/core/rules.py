"""What the shape and type rules of several families share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Dim, DType, Node, NotStatic, Shape, Symbol, format_shape
from gerund.graph.dtypes import FLOAT_TYPES, INT32, INT64, dtype_name, from_onnx
from gerund.graph.traced import is_traced
from gerund.ops.core.operator import DTypeRule, Operand, dtype_of

INDEX_TYPES = frozenset({INT32, INT64})
INTEGER_TYPES = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBER_TYPES = FLOAT_TYPES | INTEGER_TYPES


def required(node: Node, name: str) -> Any:
    if name not in node.attrs:
        raise GerundError(Code.INVALID_MODEL, f"{node} lacks its {name} attribute")
    return node.attrs[name]


def choice(node: Node, name: str, *options: str) -> str:
    """A text attribute that must be one of the options; the first is its default."""
    value: str = node.attrs.get(name, options[0])
    if value not in options:
        raise ValueError(f"{name} is {value!r}, not one of {', '.join(options)}")
    return value


def same_shape(node: Node, x: Operand, *others: Operand | None) -> Shape:
    return x.shape


def differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes are certainly not the same."""
    return a != b and not isinstance(a, Symbol) and not isinstance(b, Symbol)


def below(size: Dim, limit: int) -> bool:
    """Whether a size is certainly under the limit."""
    return not isinstance(size, Symbol) and size < limit


def agreed(a: Dim, b: Dim, what: str) -> Dim:
    """One of two sizes that must be equal: the integer, if the other is a symbol."""
    if differ(a, b):
        raise ValueError(f"{what} differ: {a} and {b}")
    return b if isinstance(a, Symbol) and not isinstance(b, Symbol) else a


def expect_shape(operand: Operand | None, shape: Shape, what: str) -> None:
    if operand is None or operand.shape == shape:
        return
    if len(operand.shape) != len(shape) or any(map(differ, operand.shape, shape)):
        raise ValueError(f"{what} is {format_shape(operand.shape)}, not {format_shape(shape)}")


def expect_rank(shape: Shape, rank: int, what: str, *, or_more: bool = False) -> None:
    if len(shape) < rank or (len(shape) > rank and not or_more):
        wanted = f"{rank} or more" if or_more else rank
        raise ValueError(f"{what} is {format_shape(shape)}, but needs rank {wanted}")


def expect_single(operand: Operand | None, what: str) -> None:
    if operand and any(differ(dim, 1) for dim in operand.shape):
        raise ValueError(f"{what} is {format_shape(operand.shape)}, not a single number")


def expect_broadcast_to(operand: Operand | None, shape: Shape, what: str) -> None:
    if operand is None:
        return
    pairs = zip(reversed(operand.shape), reversed(shape), strict=False)
    if len(operand.shape) > len(shape) or any(a != 1 and differ(a, b) for a, b in pairs):
        raise ValueError(
            f"{what} {format_shape(operand.shape)} does not broadcast to {format_shape(shape)}"
        )


def sizes_of(dims: Iterable[Dim]) -> Shape:
    """The dimensions as a shape, if none is negative."""
    shape = tuple(dims)
    if any(below(dim, 0) for dim in shape):
        raise ValueError(f"the shape {format_shape(shape)} has a negative size")
    return shape


def exact_quotient(size: Dim, parts: Dim, what: str) -> Dim:
    if below(parts, 1) or (isinstance(size, int) and isinstance(parts, int) and size % parts):
        raise ValueError(f"{what} of {size} does not divide into {parts} equal parts")
    return size // parts


def broadcast(a: Shape, b: Shape) -> Shape:
    if a == b or not b:
        return a
    extra = len(a) - len(b)
    dims = []
    for x, y in zip((1,) * -extra + a, (1,) * extra + b, strict=True):
        if x == y or y == 1:
            dims.append(x)
        elif x == 1:
            dims.append(y)
        elif isinstance(x, Symbol):
            dims.append(_broadcast_symbols(x, y) if isinstance(y, Symbol) else y)
        elif isinstance(y, Symbol):
            dims.append(x)
        else:
            raise ValueError(f"the shapes {format_shape(a)} and {format_shape(b)} do not broadcast")
    return tuple(dims)


def capped(size: Symbol, limit: int) -> Dim:
    """The smaller of the two, as when a table of positions is sliced to a text's length."""
    return Symbol.derived("min", size, limit) if limit else 0


def _broadcast_symbols(x: Symbol, y: Symbol) -> Symbol:
    for larger, smaller in ((x, y), (y, x)):
        # min(n, limit) is 1 whenever n is, so broadcasting n against it always gives n.
        if larger in smaller.operands_of("min") or smaller in larger.operands_of("broadcast"):
            return larger
    return Symbol.derived("broadcast", *sorted((x, y), key=lambda dim: sorted(dim.terms.items())))


def broadcast_shape(node: Node, first: Operand, *others: Operand) -> Shape:
    if node.opset < 7 and "axis" in node.attrs:
        raise NotImplementedError("broadcasting along an axis, as before opset 7, is not supported")
    shape = first.shape
    for other in others:
        shape = broadcast(shape, other.shape)
    return shape


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(normal)) != len(normal):
        raise ValueError(f"the axes {list(normal)} name an axis twice")
    return normal


def axis_of(node: Node, rank: int, default: int = 0) -> int:
    """The `axis` attribute, counted from the front."""
    return normal_axis(node.attrs.get("axis", default), rank)


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """The shape with any number of sizes in place of one."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def unknown_shape(rank: int) -> Shape:
    return tuple(Symbol.unknown() for _ in range(rank))


def zero_of(dtype: DType) -> Array:
    """What fills a gap: 0, or the empty string."""
    return np.array("", dtype) if dtype.hasobject else np.zeros((), dtype)


def single(operand: Operand, what: str) -> Dim:
    expect_single(operand, what)
    return operand.elements()[0]


def vector(operand: Operand, what: str) -> list[Dim]:
    if len(operand.shape) > 1:
        raise ValueError(f"{what} is {format_shape(operand.shape)}, not a vector")
    return operand.elements()


def static(dims: Iterable[Dim]) -> tuple[int, ...]:
    """Sizes that are all known, as they are at plan time. Traced ones stay traced."""
    return tuple([cast(int, dim) if is_traced(dim) else int(dim) for dim in dims])


def operands(*arrays: Array | None) -> list[Any]:
    """What a shape rule would see, so that a kernel can call it."""
    return [None if array is None else Operand(array.shape, array) for array in arrays]


def content(operand: Operand) -> Array:
    """The operand's integers as an object array of `Dim`, for shape arithmetic."""
    if operand.value is None or operand.value.dtype.kind not in "Oiub":
        raise NotStatic
    return operand.value.astype(object)


def moving(kernel: Callable[..., Any]) -> Callable[..., Array]:
    """The `symbolic` rule of a kernel that only moves the elements of its first input."""

    def rule(node: Node, x: Operand, *others: Operand | None) -> Array:
        return np.asarray(kernel(node, content(x), *(o and o.array() for o in others)), object)

    return rule


def _refuse_type(node: Node, problem: str) -> NoReturn:
    raise GerundError(Code.INVALID_MODEL, f"{node}: {problem}")


def common_dtype(
    node: Node, indices: Sequence[int] | None = None, allowed: frozenset[DType] | None = None
) -> DType:
    """The one type of these inputs (by default all); the first of them must be present."""
    first, *others = range(max(1, len(node.inputs))) if indices is None else indices
    dtype = dtype_of(node, first)
    for index in others:
        if node.optional_input(index) and (other := dtype_of(node, index)) != dtype:
            ours, theirs = dtype_name(dtype), dtype_name(other)
            _refuse_type(node, f"input {first} is {ours} but input {index} is {theirs}")
    if allowed is not None and dtype not in allowed:
        _refuse_type(node, f"input {first} cannot be {dtype_name(dtype)}")
    return dtype


def expect_dtype(node: Node, allowed: frozenset[DType], *indices: int) -> None:
    for index in indices:
        if node.optional_input(index):
            common_dtype(node, (index,), allowed)


def typed(
    allowed: frozenset[DType] | None = None,
    *,
    alike: Sequence[int] | None = None,
    indices: Sequence[int] = (),
    result: DType | list[DType] | None = None,
) -> DTypeRule:
    """A type rule: the inputs in `alike` share an allowed type, and `indices` hold integers.

    By default every input that is not in `indices` is alike, and the outputs have their type.
    """

    def rule(node: Node) -> DType | list[DType]:
        expect_dtype(node, INDEX_TYPES, *indices)
        shared = alike or [0, *(i for i in range(1, len(node.inputs)) if i not in indices)]
        dtype = common_dtype(node, shared, allowed)
        return dtype if result is None else result

    return rule


FLOATS = typed(FLOAT_TYPES)
NUMBERS = typed(NUMBER_TYPES)


def dtype_attribute(default: DType | None = None, name: str = "dtype") -> DTypeRule:
    """A type rule: the attribute's type, else the default, else that of the first input."""

    def rule(node: Node) -> DType:
        if node.attrs.get(name):
            return from_onnx(node.attrs[name])
        return dtype_of(node) if default is None else default

    return rule
