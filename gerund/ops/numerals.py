"""Numbers as text and text as numbers, as ONNX Runtime's Cast writes and reads them."""

import math
import re

import numpy as np

from gerund.graph import Array
from gerund.graph.dtypes import STRING

# As in C, a number may follow white space, and whatever follows the number is ignored.
_INTEGER = re.compile(r"\s*([+-]?)0*(\d{1,21})", re.ASCII)
_FLOAT = re.compile(
    r"""\s*(?:
        (?P<hexadecimal> [+-]?0x (?:[\da-f]+\.?[\da-f]*|\.[\da-f]+) (?:p[+-]?\d+)? )
      | (?P<decimal> [+-]? (?:\d+\.?\d*|\.\d+) (?:e[+-]?\d+)? )
      | (?P<word> [+-]? (?:inf|nan) )
    )""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)


def written(numbers: Array) -> Array:
    """Floats get eight significant digits."""
    write = _write_float if numbers.dtype.kind == "f" else "{:d}".format
    return np.array(list(map(write, numbers.ravel().tolist())), STRING).reshape(numbers.shape)


def _write_float(number: float) -> str:
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def read_floats(texts: Array) -> Array:
    return np.array(list(map(_read_float, texts.flat)), np.float64).reshape(texts.shape)


def _read_float(text: str) -> float:
    match = _FLOAT.match(text)
    if match is None:
        raise ValueError(f"{text!r:.40} is not a number")
    number = float.fromhex(match[0]) if match["hexadecimal"] else float(match[0])
    if math.isinf(number) and not match["word"]:
        raise ValueError(f"{text!r:.40} is too large for a float")
    return number


def read_integers(texts: Array, *, signed: bool) -> Array:
    """In 64 bits. Where they are not `signed`, negative ones wrap around."""
    bits = np.array([_read_integer(text, signed) % 2**64 for text in texts.flat], np.uint64)
    return (bits.view(np.int64) if signed else bits).reshape(texts.shape)


def _read_integer(text: str, signed: bool) -> int:
    match = _INTEGER.match(text)
    if match is None:
        raise ValueError(f"{text!r:.40} is not an integer")
    number = int(match[1] + match[2])
    if not (-(2**63) <= number < 2**63 if signed else abs(number) < 2**64):
        raise ValueError(f"{text!r:.40} is too large for 64 bits")
    return number
