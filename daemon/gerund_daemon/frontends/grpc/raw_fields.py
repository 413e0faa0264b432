"""A message's raw tensors, kept away from protobuf.

It would copy each twice while it holds the interpreter lock, which stalls every other request.
"""

from collections.abc import Iterable
from types import MappingProxyType

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer

# Wire types. The fixed ones give their size.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = MappingProxyType({1: 8, 5: 4})
_MOST_FIELDS = 1 << 14


def split_off(message: memoryview, number: int) -> tuple[list[memoryview], list[memoryview]]:
    """The message's stretches without the repeated `bytes` field `number`, and that field."""
    stretches: list[memoryview] = []
    values: list[memoryview] = []
    kept_from = position = 0
    for _ in range(_MOST_FIELDS):
        if position >= len(message):
            if position > len(message):
                raise malformed("it ends within a field")
            return [*stretches, message[kept_from:]], values
        start = position
        tag, position = _read_varint(message, position)
        if tag & 7 == _LENGTH_DELIMITED:
            size, position = _read_varint(message, position)
            position += size
            if tag >> 3 == number:
                stretches.append(message[kept_from:start])
                values.append(message[position - size : position])
                kept_from = position
        elif tag & 7 == _VARINT:
            _, position = _read_varint(message, position)
        elif size := _FIXED_SIZES.get(tag & 7, 0):
            position += size
        else:
            raise malformed(f"a field has the wire type {tag & 7}")
    raise GerundError(Code.RESOURCE_EXHAUSTED, f"a request has fewer than {_MOST_FIELDS} fields")


def as_fields(number: int, values: Iterable[Buffer]) -> list[Buffer]:
    """What adds the values to a serialised message, as its repeated `bytes` field `number`."""
    tag = _varint(number << 3 | _LENGTH_DELIMITED)
    return [part for value in values for part in (tag + _varint(len(value)), value)]


def malformed(reason: object) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, f"the request is no valid protobuf message: {reason}")


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise malformed("a number does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
