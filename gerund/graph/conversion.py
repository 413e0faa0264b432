"""Giving a caller's values the element type that a model wants, without changing them."""

from contextlib import suppress
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph.dtypes import FLOAT32, FLOAT64, STRING, Array, DType
from gerund.wire.strings import as_strings

_NON_FINITE_SPELLINGS = frozenset({"NaN", "Infinity", "-Infinity"})
_FLOAT32_MAX = float(np.finfo(FLOAT32).max)


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def widened(array: Array) -> Array:
    """The same values in a type that numpy knows without ml_dtypes."""
    if array.dtype.type.__module__ != ml_dtypes.__name__:
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.int8)


def convert(name: str, array: Array, dtype: DType) -> Array:
    """The array as row-major `dtype`. Only float64 may be rounded, and not to infinity."""
    if dtype == STRING:
        return as_strings(f"input {name!r}", array)
    if array.dtype.newbyteorder("=") == dtype or array.dtype.kind == dtype.kind == "c":
        return array.astype(dtype, order="C", copy=False)
    source = widened(array)
    if source.dtype.kind not in "biuf":
        message = f"input {name!r} must be {dtype}, but holds {array.dtype} values"
        raise GerundError(Code.INVALID_ARGUMENT, message)
    with np.errstate(all="ignore"):
        result = source.astype(dtype, order="C")
        kept = widened(result)
        if source.dtype.name == FLOAT64.name and is_float(dtype):
            changed = np.isfinite(source) != np.isfinite(kept)
        else:
            # A long double holds every 64-bit integer and every float exactly.
            before, after = source.astype(np.longdouble), kept.real.astype(np.longdouble)
            changed = (before != after) & ~(np.isnan(before) & np.isnan(after))
    if changed.any():
        index = np.unravel_index(changed.argmax(), changed.shape)
        _refuse(name, dtype, f"the {array.dtype.name} value {source[index]}", index)
    return result


def from_json(name: str, data: Any, dtype: DType) -> Array:
    """Nested lists of numbers or strings as an array of `dtype`."""
    if type(data) is list and (plain := _plain_numbers(data, dtype)) is not None:
        return plain
    cells = np.array(data, dtype=object)
    flat = cells.reshape(-1).tolist()
    kinds = set(map(type, flat))
    if list in kinds:
        raise GerundError(Code.INVALID_ARGUMENT, f"input {name!r} has rows of unequal length")
    if dtype == STRING:
        return convert(name, cells, dtype)
    floating = is_float(dtype)
    if not kinds <= ({int, float} if floating else {int, bool}):
        for position, cell in enumerate(flat):
            if not _fits(cell, floating):
                # pandas and JavaScript write NaN as null, but so do programs that lost a value.
                hint = '; write a missing value as "NaN"' * (cell is None and floating)
                value = "null" if cell is None else f"{cell!r:.40}"
                _refuse(name, dtype, value, np.unravel_index(position, cells.shape), hint)
    try:
        wide = cells.astype(FLOAT64 if floating else np.uint64 if dtype == np.uint64 else np.int64)
    except OverflowError:
        message = f"input {name!r} must be {dtype}, which cannot hold one of its numbers"
        raise GerundError(Code.INVALID_ARGUMENT, message) from None
    return convert(name, wide, dtype)


def _plain_numbers(values: list[Any], dtype: DType) -> Array | None:
    """The usual case, done quickly: a flat list of numbers that plainly fit."""
    kinds = set(map(type, values))
    with suppress(OverflowError):
        if dtype.kind in "iu" and kinds == {int}:
            return np.array(values, dtype)
        # The sum bounds each value, and unlike a maximum it is NaN if any of them is.
        if dtype == FLOAT32 and kinds <= {int, float} and sum(map(abs, values)) <= _FLOAT32_MAX:
            return np.array(values, dtype)
    return None


def _fits(cell: object, floating: bool) -> bool:
    if isinstance(cell, str):
        return floating and cell in _NON_FINITE_SPELLINGS
    if isinstance(cell, float):
        return floating or cell.is_integer()
    return isinstance(cell, int)


def _refuse(
    name: str, dtype: DType, value: str, index: tuple[Any, ...], hint: str = ""
) -> NoReturn:
    place = f" at {[int(i) for i in index]}" if index else ""
    message = f"input {name!r} must be {dtype}, which cannot hold {value}{place}{hint}"
    raise GerundError(Code.INVALID_ARGUMENT, message)
