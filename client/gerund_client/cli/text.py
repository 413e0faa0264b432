"""Values as text that is safe on a terminal, and as strictly valid JSON."""

import dataclasses
import json
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any


def printable(value: object) -> str:
    """The value as one line, with control and invisible characters spelled as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def to_json(data: object) -> str:
    """One line of JSON. NaN and the infinities, which JSON lacks, become strings."""
    return json.dumps(_plain(data), allow_nan=False)


def _plain(data: Any) -> Any:
    if isinstance(data, float):
        return data if math.isfinite(data) else json.dumps(data)
    if data is None or isinstance(data, str | int):
        return data
    if isinstance(data, Mapping):
        return {str(key): _plain(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_plain(item) for item in data]
    if dataclasses.is_dataclass(data):
        return {f.name: _plain(getattr(data, f.name)) for f in dataclasses.fields(data)}
    if hasattr(data, "tolist"):
        return _plain(data.tolist())
    return str(data)


def table_lines(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Each row stays on one line and no cell is cut, so that names can be found and copied."""
    titles = [header.removeprefix(">") for header in headers]
    cells = [[printable(cell) for cell in row] for row in (titles, *rows)]
    widths = [max(map(_width, column)) for column in zip_longest(*cells, fillvalue="")]

    def padded(cell: str, header: str, width: int) -> str:
        padding = " " * (width - _width(cell))
        return padding + cell if header.startswith(">") else cell + padding

    return ["  ".join(map(padded, row, headers, widths)).rstrip() for row in cells]


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)


def shape_text(shape: Iterable[object] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def number_text(number: float | None) -> str:
    return "-" if number is None else f"{number:.5g}"


def bytes_text(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def duration_text(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            amount = seconds / size
            return f"{amount:.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"
    return f"{seconds * 1e6:.0f} µs"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
