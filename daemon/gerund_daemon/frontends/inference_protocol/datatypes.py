"""The protocol's datatypes and shapes, and a tensor's raw bytes."""

import math
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph.dtypes import STRING, Array, DType, dtype_named
from gerund.wire.codec import Buffer
from gerund.wire.strings import decode_strings, encode_strings
from gerund_daemon.frontends.inference_protocol.requests import invalid
from gerund_daemon.system.settings import Limits, over_limit

_DATATYPES = MappingProxyType(
    {
        "bool": "BOOL",
        "bfloat16": "BF16",
        "str": "BYTES",
        **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
        **{f"int{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
        **{f"uint{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
    }
)
_DTYPES = MappingProxyType({datatype: dtype_named(name) for name, datatype in _DATATYPES.items()})
# A dtype's `name` is worked out anew each time, which is too slow for the request path.
_BY_DTYPE = MappingProxyType({dtype: datatype for datatype, dtype in _DTYPES.items()})
_MOST_AXES = 64


def datatype_of(dtype_name: str) -> str:
    """For metadata, which also lists types that the protocol cannot carry."""
    return _DATATYPES.get(dtype_name) or dtype_name.upper()


def input_dtype(name: str, datatype: str, shape: Sequence[int], limits: Limits) -> DType:
    """Checks an input's datatype, shape and size, before its data is looked at."""
    dtype = _DTYPES.get(datatype)
    if dtype is None:
        raise invalid(
            f"input {name!r} has the datatype {datatype!r:.40}; use one of {', '.join(_DTYPES)}"
        )
    if len(shape) > _MOST_AXES or (shape and not 0 <= min(shape) <= max(shape) < 2**63):
        raise invalid(f"input {name!r} needs a 'shape' of sizes from 0 up, not {shape!s:.80}")
    size = math.prod(shape) * dtype.itemsize
    if size > limits.max_tensor_bytes:
        raise over_limit(f"the bytes of input {name!r} number", size, limits, "max_tensor_bytes")
    return dtype


def output_datatype(name: str, array: Array) -> str:
    datatype = _BY_DTYPE.get(array.dtype)
    if datatype is None:
        message = f"output {name!r} is {array.dtype}, for which the protocol has no datatype"
        raise GerundError(Code.UNSUPPORTED, message)
    return datatype


def from_raw(name: str, dtype: DType, shape: Sequence[int], raw: Buffer) -> Array:
    """A view of little-endian, row-major bytes. Strings are copied, and must be UTF-8."""
    if dtype == STRING:
        try:
            return decode_strings(raw, shape)
        except ValueError as error:
            raise invalid(f"input {name!r} of shape {list(shape)}: {error}") from None
    size = math.prod(shape) * dtype.itemsize
    if size != len(raw):
        raise invalid(
            f"input {name!r} of shape {list(shape)} takes {size} bytes, but it has {len(raw)}"
        )
    return shaped(name, np.frombuffer(raw, dtype), shape)


def to_raw(array: Array) -> Buffer:
    return encode_strings(array) if array.dtype == STRING else array.reshape(-1).view("B").data


def shaped(name: str, values: Array, shape: Sequence[int]) -> Array:
    """Flat values in the input's shape. Nested ones must have it already."""
    if values.size != math.prod(shape) or (values.ndim > 1 and values.shape != tuple(shape)):
        found = list(values.shape) if values.ndim > 1 else f"{values.size} values"
        raise invalid(f"input {name!r} has the shape {list(shape)}, but its data has {found}")
    try:
        return values.reshape(shape)
    except ValueError as error:
        raise invalid(f"input {name!r} cannot have the shape {list(shape)}: {error}") from None
