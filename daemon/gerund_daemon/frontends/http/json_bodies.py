"""Parsing and writing JSON without holding up the loop, however large it is."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from gerund.wire.codec import Fields
from gerund.wire.strings import LIGHT_BYTES
from gerund_daemon.frontends.http.messages import Request
from gerund_daemon.frontends.inference_protocol.requests import invalid

T = TypeVar("T")

# Less JSON than this is handled faster than a thread can be woken.
_LIGHT_BYTES = 16 * 1024


async def read_json(request: Request, interpret: Callable[[Fields], T]) -> T:
    """What `interpret` makes of the body's JSON object. For a large one it runs in a thread."""
    if len(request.json) <= _LIGHT_BYTES:
        fields = _parse(request.json)
        if len(request.binary) <= LIGHT_BYTES or not _has_strings(fields):
            return interpret(fields)
    return await trio.to_thread.run_sync(lambda: interpret(_parse_politely(request.json)))


async def write_json(make: Callable[[], object]) -> bytes:
    """The JSON of what `make` returns. Both run in a thread, and cancelling stops the writing."""

    def write() -> bytes:
        text = bytearray()
        # Only this way of encoding lets go of the interpreter lock.
        for piece in json.JSONEncoder().iterencode(make()):
            trio.from_thread.check_cancelled()
            text += piece.encode()
        return bytes(text)

    return await trio.to_thread.run_sync(write)


def _has_strings(fields: Fields) -> bool:
    """Unlike numbers, strings in the body's binary part are read one by one."""
    entries = fields.get("inputs")
    return isinstance(entries, list) and any(
        isinstance(entry, dict) and entry.get("datatype") == "BYTES" for entry in entries
    )


def _parse_politely(text: memoryview) -> Fields:
    """The parser lets go of the interpreter lock, and can be stopped, only inside callbacks."""

    def checked(convert: Callable[[Any], object]) -> Callable[[Any], object]:
        def callback(parsed: Any) -> object:
            trio.from_thread.check_cancelled()
            return convert(parsed)

        return callback

    return _parse(
        text, parse_int=checked(int), parse_float=checked(float), object_hook=checked(dict)
    )


def _parse(text: memoryview, **callbacks: Any) -> Fields:
    try:
        data = json.loads(bytes(text), **callbacks)
    except (ValueError, RecursionError) as error:
        raise invalid(f"the request is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise invalid("the request must be a JSON object")
    return data
