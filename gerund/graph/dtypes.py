"""Element types: numpy dtypes, with their ONNX numbers."""

from types import MappingProxyType
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gerund.errors import Code, GerundError
from gerund.wire import strings

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
# Every element is a `str`.
STRING: DType = strings.STRING

# float32 holds every whole number up to this one.
LARGEST_WHOLE_FLOAT = 2**24
HALF_TYPES = frozenset({FLOAT16, BFLOAT16})
FLOAT_TYPES = HALF_TYPES | {FLOAT32, FLOAT64}

# Types narrower than a byte take a whole byte per element in memory.
_NAMES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    8: "object", 9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
    14: "complex64", 15: "complex128", 16: "bfloat16", 17: "float8_e4m3fn",
    18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4",
    23: "float4_e2m1fn", 24: "float8_e8m0fnu", 25: "uint2", 26: "int2", 27: "float6_e2m3fn",
    28: "float6_e3m2fn",
}  # fmt: skip
ONNX_TYPES = MappingProxyType({number: np.dtype(name) for number, name in _NAMES.items()})
ONNX_NUMBERS = MappingProxyType({dtype: number for number, dtype in ONNX_TYPES.items()})


def from_onnx(number: int) -> DType:
    if number not in ONNX_TYPES:
        raise GerundError(Code.UNSUPPORTED, f"the element type number {number} is not supported")
    return ONNX_TYPES[number]


def dtype_name(dtype: DType | None) -> str:
    """What users see a type called."""
    if dtype is not None and dtype.hasobject and dtype.names:
        # A sequence or an optional.
        return dtype.names[0]
    return strings.STRING_NAME if dtype == STRING else str(dtype)


def dtype_named(name: str) -> DType:
    return STRING if name == strings.STRING_NAME else np.dtype(name)
