"""The handshake, errors, and typed reading of a message's fields."""

from collections.abc import Iterable
from typing import Any, TypeVar

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields

PROTOCOL = 1

T = TypeVar("T")


def hello() -> Fields:
    return {"id": 0, "op": "hello", "protocol": PROTOCOL}


def check_protocol(fields: Fields, *, theirs: str, ours: str) -> None:
    if (protocol := required(fields, "protocol", int)) != PROTOCOL:
        raise GerundError(
            Code.VERSION_MISMATCH,
            f"the {theirs} speaks protocol {protocol} and the {ours} speaks protocol {PROTOCOL}; "
            "upgrade the older one",
        )


def failure(call_id: int | None, error: GerundError) -> Fields:
    return {"id": call_id, "error": {"code": error.code, "message": error.message}}


def error_of(reply: Fields) -> GerundError | None:
    error = reply.get("error")
    return GerundError(error["code"], error["message"]) if error else None


def result_of(reply: Fields) -> Fields:
    if "error" in reply:
        raise GerundError(reply["error"]["code"], reply["error"]["message"])
    result: Fields = reply["result"]
    return result


def optional(fields: Fields, key: str, kind: type[T]) -> T | None:
    """The field, or None if it is absent or nil. An integer will do for a float."""
    value: Any = fields.get(key)
    if value is None or type(value) is kind:
        return value
    if kind is float and type(value) is int:
        return float(value)  # type: ignore[return-value]
    raise GerundError(
        Code.INVALID_ARGUMENT,
        f"{key!r} must be of type {kind.__name__}, not {type(value).__name__}",
    )


def required(fields: Fields, key: str, kind: type[T]) -> T:
    value: T | None = fields.get(key)
    if type(value) is not kind:
        value = optional(fields, key, kind)
    if value is None:
        raise GerundError(Code.INVALID_ARGUMENT, f"{key!r} is missing")
    return value


def optional_list(fields: Fields, key: str, kind: type[T]) -> list[T] | None:
    values = optional(fields, key, list)
    if values and set(map(type, values)) != {kind}:
        raise GerundError(Code.INVALID_ARGUMENT, f"{key!r} must be a list of {kind.__name__}")
    return values


def check_keys(field: str, keys: Iterable[object]) -> None:
    """Refuse a map with keys that are not strings, for which the peer would drop the connection."""
    for key in keys:
        if not isinstance(key, str):
            raise GerundError(Code.INVALID_ARGUMENT, f"{field!r} needs names as keys, not {key!r}")
