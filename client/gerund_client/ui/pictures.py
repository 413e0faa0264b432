"""A slice of a tensor, made small enough to send and draw."""

import base64
import math
import re
from collections.abc import Sequence

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph.conversion import widened
from gerund.graph.dtypes import STRING, Array
from gerund.wire.codec import Fields
from gerund_client.cli.text import counted, shape_text

# An index or a range for each axis.
Cut = Sequence[int | range]

_MOST_ROWS, _MOST_COLUMNS = 128, 192
_MOST_TILES, _TILE_SIDE = 24, 56
_MOST_STRINGS, _LONGEST_STRING = 100, 500
_PART = re.compile(r"(-?\d{1,18})|(-?\d{1,18})?\s*:\s*(-?\d{1,18})?")


def usual_cut(shape: Sequence[int], *, is_attention: bool, is_image: bool) -> Cut:
    """The last two axes; the heads of one query; or each channel of an image."""
    shown = {len(shape) - 1, len(shape) - 2}
    if len(shape) == 4 and is_attention and shape[2] == 1:
        shown = {1, 3}
    elif len(shape) == 4 and is_image:
        shown = {1, 2, 3} if shape[2] * shape[3] > 1 else {0, 1}
    return [range(size) if axis in shown else 0 for axis, size in enumerate(shape)]


def read_cut(text: str, shape: Sequence[int]) -> Cut:
    """As numpy writes it. It is fitted to the shape, which may change with each request."""
    parts = [part.strip() for part in text.strip("[], ").split(",")]
    rest = parts.index("...") if "..." in parts else len(parts)
    del parts[rest : rest + 1]
    if len(parts) > len(shape):
        given = counted(len(parts), "part")
        raise _invalid(f"The slice has {given}, but the shape is {shape_text(shape)}.")
    parts[rest:rest] = [":"] * (len(shape) - len(parts))
    cut: list[int | range] = []
    for part, size in zip(parts, shape, strict=True):
        if not (found := _PART.fullmatch(part)):
            raise _invalid(f"{part!r:.40} is neither an index such as 3 nor a range such as 8:16.")
        index, start, stop = (None if number is None else int(number) for number in found.groups())
        if index is None:
            cut.append(range(size)[start:stop] or range(size))
        else:
            cut.append(max(-size, min(index, size - 1)) % size)
    if sum(isinstance(part, range) for part in cut) > 3:
        raise _invalid("At most three axes can be ranges. Give the others an index.")
    return cut


def cut_texts(cut: Cut, shape: Sequence[int]) -> list[str]:
    return [
        str(part) if isinstance(part, int) else ":" if len(part) == size else _range_text(part)
        for part, size in zip(cut, shape, strict=True)
    ]


def picture(array: Array, cut: Cut) -> Fields:
    """Two ranges make a heat map, and three a tile for each index of the first."""
    spans = [(axis, part) for axis, part in enumerate(cut) if isinstance(part, range)]
    index = tuple(slice(p.start, p.stop) if isinstance(p, range) else p for p in cut)
    values = array[(*index, ...)]
    if array.dtype == STRING:
        strings = [text[:_LONGEST_STRING] for text in values.flat[:_MOST_STRINGS]]
        return {"kind": "strings", "strings": strings, "count": values.size}
    is_tiled = len(spans) == 3
    stack = values.reshape((1,) * (3 - values.ndim) + values.shape)[:_MOST_TILES]
    stack = np.abs(stack) if stack.dtype.kind == "c" else widened(stack)
    most = (_TILE_SIDE, _TILE_SIDE) if is_tiled else (_MOST_ROWS, _MOST_COLUMNS)
    blocks = [math.ceil(size / limit) for size, limit in zip(stack.shape[1:], most, strict=True)]
    cells = _reduced(stack, blocks)
    tiles, rows, columns = (
        {"axis": axis, "start": part.start, "size": len(part), "block": block, "count": count}
        for (axis, part), block, count in zip(
            [(None, range(1))] * (3 - len(spans)) + spans, (1, *blocks), cells.shape, strict=True
        )
    )
    return {
        "kind": "tiles" if is_tiled else "map",
        **{"tiles": tiles, "rows": rows, "columns": columns},
        "cells": base64.b64encode(cells.astype("<f8").tobytes()).decode(),
    }


def _reduced(stack: Array, blocks: Sequence[int]) -> Array:
    """Each block's element of largest magnitude, or NaN if it has one, so that no outlier hides."""
    high = low = stack
    with np.errstate(invalid="ignore"):
        for axis, block in enumerate(blocks, 1):
            starts = np.arange(0, stack.shape[axis], block)
            high, low = (
                np.maximum.reduceat(high, starts, axis),
                np.minimum.reduceat(low, starts, axis),
            )
        high, low = high.astype(np.float64), low.astype(np.float64)
        return np.where(-low > high, low, high)


def _range_text(part: range) -> str:
    return f"{part.start}:{part.stop}"


def _invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)
