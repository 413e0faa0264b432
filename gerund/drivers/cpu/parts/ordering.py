"""Numbers as unsigned integers that sort the same way, so that one comparison serves all types."""

import numpy as np

from gerund.drivers.cpu.dsl import Val, select
from gerund.graph import Array, DType


def key_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def sort_key(x: Val, nan_key: Val | None = None) -> Val:
    """Both zeros get one key. No float but NaN gets the keys 0, 1 or the two highest."""
    unsigned, sign = key_type(x.dtype), 1 << (8 * x.dtype.itemsize - 1)
    if not x.is_float:
        return x.to(unsigned) ^ (sign if x.dtype.kind == "i" else 0)
    bits = (x + 0.0).view(unsigned)
    key = select(x < 0, ~bits, bits | sign)
    return select(x.is_nan(), -1 if nan_key is None else nan_key, key)


def sort_keys(floats: Array) -> Array:
    """What `sort_key` gives for each float that is not NaN."""
    bits = (floats + 0).view(key_type(floats.dtype))
    return np.where(floats < 0, ~bits, bits | (1 << (8 * floats.itemsize - 1)))
