"""Arrays as descriptions in a frame's header and bytes in its payload or in shared memory."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
from gerund.wire.strings import (
    STRING_NAME,
    as_strings,
    decode_strings,
    encode_strings,
    encoded_size,
    holds_text,
)

Array: TypeAlias = NDArray[Any]

ALIGNMENT = 64
# From this size shared memory beats the socket.
SHARED_BYTES = 1 << 16

_NARROW_TYPES = [
    getattr(ml_dtypes, name)
    for name in ml_dtypes.__all__
    if name.startswith(("bfloat", "float", "int", "uint"))
]
_DTYPES = MappingProxyType({d.name: d for d in map(np.dtype, [*"?bBhHiIlLefdFD", *_NARROW_TYPES])})
_NAMES = MappingProxyType({dtype: name for name, dtype in _DTYPES.items()})


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def wire_size(array: Array) -> int:
    """The bytes that it takes on the wire, which is what limits count."""
    return encoded_size(array) if array.dtype.hasobject else array.nbytes


def as_tensor(name: str, value: ArrayLike) -> Array:
    """`value` as an array of a type that the wire has, in this machine's byte order."""
    if type(value) is np.ndarray and value.dtype in _NAMES:
        return value
    if holds_text(value):
        return as_strings(repr(name), value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise GerundError(Code.INVALID_ARGUMENT, f"{name!r} is not a tensor: {error}") from None
    if array.dtype in _NAMES:
        return array
    if holds_text(array):
        return as_strings(repr(name), value)
    if array.dtype.name in _DTYPES:
        return array.astype(_DTYPES[array.dtype.name])
    raise GerundError(
        Code.INVALID_ARGUMENT, f"{name!r} has the type {array.dtype}, which cannot be sent"
    )


def describe(array: Array, offset: int) -> Fields:
    return {
        "dtype": _NAMES[array.dtype],
        "shape": array.shape,
        "offset": offset,
        "size": array.nbytes,
    }


def pack(arrays: Mapping[str, Array]) -> tuple[Fields, list[Buffer]]:
    """Descriptions by name, and the payload. Row-major arrays are not copied."""
    descriptions = {}
    buffers: list[Buffer] = []
    end = 0
    for name, array in arrays.items():
        if padding := -end % ALIGNMENT:
            buffers.append(bytes(padding))
        end += padding
        if array.dtype.hasobject:
            buffers.append(encode_strings(array))
            place = {"offset": end, "size": len(buffers[-1])}
            descriptions[name] = {"dtype": STRING_NAME, "shape": array.shape, **place}
        else:
            buffers.append(array.tobytes() if array.nbytes < 4096 else array.ravel().view("B").data)
            descriptions[name] = describe(array, end)
        end += len(buffers[-1])
    return descriptions, buffers


def unpack(
    descriptions: Fields, payload: Buffer, shared: Callable[[int], Array] | None = None
) -> dict[str, Array]:
    """Views of the described numbers, and copies of strings.

    `shared` gives the bytes of the frame's nth file.
    """
    arrays = {}
    for name, description in descriptions.items():
        try:
            file = description.get("file")
            source = payload if file is None or shared is None else shared(file)
            arrays[name] = _view(description, source)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            reason = f"{error} is missing" if type(error) is KeyError else error
            raise GerundError(
                Code.INVALID_ARGUMENT, f"the tensor {name!r} is wrongly described: {reason}"
            ) from None
    return arrays


def _view(description: Fields, source: Buffer | Array) -> Array:
    dtype = _DTYPES.get(description["dtype"])
    if dtype is None and description["dtype"] != STRING_NAME:
        raise ValueError(f"the type {description['dtype']!r} is unknown")
    shape, offset, size = description["shape"], description["offset"], description["size"]
    if offset < 0 or size < 0 or offset + size > len(source):
        raise ValueError(f"{size} bytes at offset {offset} lie outside the {len(source)} sent")
    if shape and min(shape) < 0:
        raise ValueError(f"the shape {shape} has a negative size")
    if dtype is None:
        return decode_strings(memoryview(cast(Buffer, source))[offset : offset + size], shape)
    if offset % dtype.itemsize:
        raise ValueError(f"the offset {offset} is not a multiple of the element size")
    array: Array = np.ndarray(shape, dtype, source, offset)
    if array.nbytes != size:
        raise ValueError(f"the shape {shape} takes {array.nbytes} bytes, not {size}")
    return array
