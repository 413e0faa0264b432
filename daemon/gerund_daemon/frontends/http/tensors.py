"""The tensors of an HTTP body, as JSON or as raw bytes."""

import json
from collections.abc import Iterator

import numpy as np

from gerund.graph.conversion import from_json, widened
from gerund.graph.dtypes import Array
from gerund.wire.codec import Fields
from gerund.wire.messages import optional_list, required
from gerund_daemon.frontends.inference_protocol.datatypes import from_raw, input_dtype, shaped
from gerund_daemon.frontends.inference_protocol.requests import invalid
from gerund_daemon.system.settings import Limits

# Writing this many values takes about a millisecond, after which other tasks get a turn.
VALUES_PER_STEP = 2048

# Raises ValueError for NaN and the infinities.
finite_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def read_tensor(
    name: str, entry: Fields, raw_size: int | None, binary: memoryview, limits: Limits
) -> Array:
    """From the entry's `data`, or else from the first `raw_size` bytes of `binary`."""
    datatype, shape = required(entry, "datatype", str), optional_list(entry, "shape", int)
    if shape is None:
        raise invalid(f"input {name!r} needs a 'shape'")
    dtype = input_dtype(name, datatype, shape, limits)
    if (raw_size is None) == ("data" not in entry):
        raise invalid(f"input {name!r} needs either 'data' or a 'binary_data_size' parameter")
    if raw_size is None:
        return shaped(name, from_json(name, entry["data"], dtype), shape)
    if not 0 <= raw_size <= len(binary):
        raise invalid(
            f"the binary_data_size of input {name!r} is {raw_size}, "
            f"and {len(binary)} are left in the body"
        )
    return from_raw(name, dtype, shape, binary[:raw_size])


def json_values(array: Array) -> Iterator[bytes]:
    """Pieces of the flat list, without its brackets. NaN and the infinities become strings."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, VALUES_PER_STEP):
        step = widened(flat[start : start + VALUES_PER_STEP])
        values = step.tolist()
        try:
            text = finite_json(values)
        except ValueError:
            for index in np.flatnonzero(~np.isfinite(step)):
                values[index] = json.dumps(values[index])
            text = finite_json(values)
        yield (f",{text[1:-1]}" if start else text[1:-1]).encode()
