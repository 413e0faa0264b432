"""Reading a request's parameters, so that none is passed over in silence."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund_daemon.frontends.inference_protocol.requests import invalid

# These concern billing, storage or speed at OpenAI, and change no answer.
_IGNORED = frozenset(
    {
        *("user", "safety_identifier", "metadata", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("parallel_tool_calls", "include_obfuscation", "cache_control", "prompt_cache_breakpoint"),
    }
)
# Features that Gerund lacks, each with the values that ask for nothing of it.
_ONLY: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        "audio": (),
        "best_of": (1,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "min_p": (0,),
        "modalities": (["text"],),
        "moderation": (),
        "reasoning_effort": ("none",),
        "repetition_penalty": (1,),
        "response_format": ({"type": "text"},),
        "store": (False,),
        "suffix": ("",),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "verbosity": ("medium",),
        "web_search_options": (),
        # In an assistant's message that a client sends back as it came.
        "annotations": ([],),
        "refusal": ("",),
        "tool_calls": ([],),
    }
)
_KINDS = MappingProxyType(
    {
        bool: "true or false",
        int: "a whole number",
        str: "a string",
        list: "a list",
        dict: "an object",
    }
)


class Parameters:
    """A JSON object, in which null is absence. `finish` refuses what nobody took."""

    def __init__(self, given: object, place: str = "") -> None:
        if not isinstance(given, dict):
            raise invalid(f"{place!r} must be an object, not {shown(given)}")
        self._left: Fields = {key: value for key, value in given.items() if value is not None}
        self._prefix = f"{place}." if place else ""

    def take(self, key: str, kind: type | None = None, *, required: bool = False) -> Any:
        value = self._left.pop(key, None)
        if value is None and required:
            raise invalid(f"{self._prefix + key!r} is missing")
        if value is not None and kind and type(value) is not kind:
            raise invalid(f"{self._prefix + key!r} must be {_KINDS[kind]}, not {shown(value)}")
        return value

    def finish(self) -> None:
        for key, value in self._left.items():
            if key in _IGNORED or value in _ONLY.get(key, ()):
                continue
            message = f"{self._prefix + key!r:.100} is not supported"
            if accepted := _ONLY.get(key):
                message += f", except as {' or '.join(map(shown, accepted))}"
            raise GerundError(Code.UNSUPPORTED, message)


def shown(value: object) -> str:
    return f"{json.dumps(value):.80}"
