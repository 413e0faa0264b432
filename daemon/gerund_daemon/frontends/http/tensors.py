"""The protocol's tensors, as JSON and as raw bytes."""

import json
import math
from collections.abc import Iterator
from types import MappingProxyType

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph.conversion import from_json, widened
from gerund.graph.dtypes import Array, DType
from gerund.wire.codec import Fields
from gerund.wire.messages import optional, optional_list, required
from gerund_daemon.frontends.http.messages import invalid
from gerund_daemon.system.settings import Limits, over_limit

_DATATYPES = MappingProxyType(
    {
        "bool": "BOOL",
        "bfloat16": "BF16",
        **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
        **{f"int{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
        **{f"uint{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
    }
)
_DTYPES = MappingProxyType({datatype: np.dtype(name) for name, datatype in _DATATYPES.items()})
# Other threads get a turn between runs of this many values.
_VALUES_PER_STEP = 2048


def datatype_of(dtype_name: str) -> str | None:
    return _DATATYPES.get(dtype_name)


def read_tensor(name: str, entry: Fields, binary: memoryview, limits: Limits) -> tuple[Array, int]:
    """The array, and how many bytes it took from the start of `binary`."""
    dtype, shape = _read_type(name, entry)
    size = math.prod(shape) * dtype.itemsize
    if size > limits.max_tensor_bytes:
        raise over_limit(f"the bytes of input {name!r} number", size, limits, "max_tensor_bytes")
    taken = optional(optional(entry, "parameters", dict) or {}, "binary_data_size", int)
    if (taken is None) == ("data" not in entry):
        raise invalid(f"input {name!r} needs either 'data' or a 'binary_data_size' parameter")
    if taken is None:
        values = from_json(name, entry["data"], dtype)
        if values.nbytes != size or (values.ndim > 1 and list(values.shape) != shape):
            found = list(values.shape) if values.ndim > 1 else f"{values.size} values"
            raise invalid(f"input {name!r} has the shape {shape}, but its data has {found}")
    elif taken != size or size > len(binary):
        raise invalid(
            f"input {name!r} of shape {shape} takes {size} bytes, but its binary_data_size is "
            f"{taken} and {len(binary)} are left in the body"
        )
    else:
        values = np.frombuffer(binary[:size], dtype)
    try:
        return values.reshape(shape), taken or 0
    except ValueError as error:
        raise invalid(f"input {name!r} cannot have the shape {shape}: {error}") from None


def _read_type(name: str, entry: Fields) -> tuple[DType, list[int]]:
    datatype, shape = required(entry, "datatype", str), optional_list(entry, "shape", int)
    if datatype not in _DTYPES:
        raise invalid(
            f"input {name!r} has the datatype {datatype!r:.40}; use one of {', '.join(_DTYPES)}"
        )
    if shape is None or len(shape) > 64 or not all(0 <= dim < 2**63 for dim in shape):
        raise invalid(f"input {name!r} needs a 'shape' of sizes from 0 up, not {shape!s:.80}")
    return _DTYPES[datatype], shape


def describe_tensor(name: str, array: Array) -> Fields:
    datatype = datatype_of(array.dtype.name)
    if datatype is None:
        message = f"output {name!r} is {array.dtype}, for which the HTTP protocol has no datatype"
        raise GerundError(Code.UNSUPPORTED, message)
    return {"name": name, "datatype": datatype, "shape": array.shape}


def json_values(array: Array) -> Iterator[bytes]:
    """Pieces of the flat list, without its brackets. NaN and the infinities become strings."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _VALUES_PER_STEP):
        step = widened(flat[start : start + _VALUES_PER_STEP])
        values = step.tolist()
        for index in np.flatnonzero(~np.isfinite(step)):
            values[index] = json.dumps(values[index])
        text = json.dumps(values, separators=(",", ":"))[1:-1]
        yield (f",{text}" if start else text).encode()
