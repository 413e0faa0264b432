"""String tensors, which are object arrays of `str`, and their bytes.

Each element travels as its length, in four little-endian bytes, and then its UTF-8. That is also
the Open Inference Protocol's form of `BYTES`.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer

STRING = np.dtype(object)
# numpy takes this name too, so `np.array(texts, spec.dtype)` makes an input that is accepted.
STRING_NAME = "str"
# Strings are converted one by one. This many bytes of them take under a millisecond.
LIGHT_BYTES = 16 * 1024

_LENGTH = struct.Struct("<I")


def holds_text(tensor: Any) -> bool:
    """Whether an array, or nested lists going by their first element, are meant as strings."""
    if isinstance(tensor, np.ndarray):
        return tensor.dtype.kind in "OSTU"
    if isinstance(tensor, list | tuple):
        return bool(tensor) and holds_text(tensor[0])
    return isinstance(tensor, str | bytes)


def as_strings(what: str, texts: Any) -> NDArray[Any]:
    """A string tensor from an array or nested lists of `str` or of UTF-8 `bytes`."""
    # Lists must not pass through numpy's own text types, which drop a trailing NUL.
    cells = np.array(texts, STRING, order="C")
    flat = cells.reshape(-1)
    for position, cell in enumerate(flat.tolist()):
        if type(cell) is str and cell.isascii():
            continue
        if not isinstance(cell, str | bytes):
            _refuse(what, f"{cell!r:.40}", "is not a string", position, cells.shape)
        try:
            flat[position] = (cell.encode() if isinstance(cell, str) else cell).decode()
        except UnicodeEncodeError:
            _refuse(what, f"{cell!r:.40}", "has a lone surrogate", position, cells.shape)
        except UnicodeDecodeError:
            _refuse(what, f"{cell!r:.40}", "is not valid UTF-8", position, cells.shape)
    return cells


def _refuse(what: str, cell: str, problem: str, position: int, shape: Sequence[int]) -> NoReturn:
    place = f" at {[int(i) for i in np.unravel_index(position, shape)]}" if shape else ""
    raise GerundError(Code.INVALID_ARGUMENT, f"{what} holds {cell}{place}, which {problem}")


def encoded_size(strings: NDArray[Any]) -> int:
    """The length of what `encode_strings` returns."""
    lengths = (len(text) if text.isascii() else len(text.encode()) for text in strings.flat)
    return _LENGTH.size * strings.size + sum(lengths)


def has_many_strings(arrays: Iterable[NDArray[Any]]) -> bool:
    """Whether converting these would hold up an event loop."""
    return any(
        array.dtype.hasobject and (array.nbytes > LIGHT_BYTES or encoded_size(array) > LIGHT_BYTES)
        for array in arrays
    )


def encode_strings(strings: NDArray[Any]) -> bytes:
    return b"".join([_LENGTH.pack(len(text)) + text for text in map(str.encode, strings.flat)])


def decode_strings(content: Buffer, shape: Sequence[int]) -> NDArray[Any]:
    """Raises `ValueError` unless `content` is exactly the strings of that shape."""
    content, count = bytes(content), math.prod(shape)
    if count * _LENGTH.size > len(content):
        raise ValueError(f"{len(content)} bytes are too few for {count} strings")
    texts: list[str] = []
    end = 0
    try:
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(content, end)[0]
            if end > len(content):
                raise struct.error
            texts.append(content[start:end].decode())
    except struct.error:
        raise ValueError(f"its {len(content)} bytes end inside string {len(texts)}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"string {len(texts)}, {error.object!r:.40}, is not valid UTF-8") from None
    if end != len(content):
        raise ValueError(f"{count} strings take {end} bytes, not {len(content)}")
    return np.array(texts, STRING).reshape(shape)
