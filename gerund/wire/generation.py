"""What a `generate` call asks for, and what it gets; see docs/generation.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import msgpack

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields

MOST_CHOICES = 128
MOST_ALTERNATIVES = 20
MOST_STOPS = 64
LONGEST_STOP = 1024
# No model's context is this long, so a longer list is refused unread.
MOST_TOKENS = 1 << 20
_LARGEST_ID = 2**31 - 1
_WHOLE_NUMBERS = (
    ("max_tokens", 1, 2**62),
    ("top_k", 0, _LARGEST_ID),
    ("seed", -(2**63), 2**64 - 1),
    ("n", 1, MOST_CHOICES),
    ("logprobs", 0, MOST_ALTERNATIVES),
)
_NUMBERS = (
    ("temperature", 0, 100),
    ("top_p", 0, 1),
    ("presence_penalty", -2, 2),
    ("frequency_penalty", -2, 2),
)


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """Making one checks all that can be checked without the model."""

    # Text, or token ids. Or else `messages`, for the model's chat template.
    prompt: str | Sequence[int] | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    # None goes on to the end of the context.
    max_tokens: int | None = None
    # 0 takes the likeliest token.
    temperature: float = 1.0
    top_p: float = 1.0
    # 0 is no limit.
    top_k: int = 0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # By token id. On the wire the ids are decimal strings.
    logit_bias: Mapping[Any, float] = field(default_factory=dict)
    # How many alternatives come with each token's log-probability. None asks for neither.
    logprobs: int | None = None
    ignore_stop_tokens: bool = False
    stream: bool = False

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise _invalid("give either 'prompt' or 'messages'")
        if self.prompt is None:
            _check_messages(self.messages)
        else:
            object.__setattr__(self, "prompt", _prompt(self.prompt))
        for name, least, most in _WHOLE_NUMBERS:
            if (value := getattr(self, name)) is not None:
                _check_whole_number(name, value, least, most)
        for name, least, most in _NUMBERS:
            _check_number(name, getattr(self, name), least, most)
        for name in ("ignore_stop_tokens", "stream"):
            if not isinstance(value := getattr(self, name), bool):
                raise _invalid(f"{name!r} must be true or false, not {value!r:.60}")
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))

    def to_wire(self) -> Fields:
        return {option.name: getattr(self, option.name) for option in fields(self)}

    @classmethod
    def from_wire(cls, message: Mapping[str, Any]) -> Self:
        known = (option.name for option in fields(cls))
        return cls(**{name: message[name] for name in known if message.get(name) is not None})


class TokenScore(NamedTuple):
    """A token's log-probability as the model gave it, before temperature and penalties."""

    token: int
    # They may be a part of a character.
    bytes: bytes
    logprob: float
    # The likeliest tokens in its place, best first.
    top: Sequence["TokenScore"] = ()

    @classmethod
    def from_wire(cls, given: Fields) -> "TokenScore":
        top = [cls.from_wire(other) for other in given.get("top", ())]
        return cls(given["token"], given["bytes"], given["logprob"], top)


@dataclass(frozen=True, slots=True)
class Choice:
    """One of a request's `n` answers, or in a stream the next piece of one."""

    index: int
    text: str
    tokens: Sequence[int]
    # "stop" or "length". In a stream, None until the choice's last piece.
    finish_reason: str | None
    logprobs: Sequence[TokenScore] = ()

    @classmethod
    def from_wire(cls, given: Fields) -> Self:
        scores = [TokenScore.from_wire(score) for score in given.get("logprobs", ())]
        return cls(given["index"], given["text"], given["tokens"], given["finish_reason"], scores)


@dataclass(frozen=True, slots=True)
class Generated:
    """A whole answer. `text`, `tokens` and `finish_reason` are those of the first choice."""

    choices: Sequence[Choice]
    prompt_tokens: int
    # Those of the prompt that an earlier request had left in a cache.
    cached_tokens: int
    completion_tokens: int
    # Giving it to another request repeats this one's tokens.
    seed: int
    request_id: str
    # Seconds. The first token's are counted from the request's arrival.
    queue_time: float
    compute_time: float
    first_token_time: float
    # The operators and tasks in which the overflow guard tripped.
    tripped: Sequence[str] = ()

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def tokens(self) -> Sequence[int]:
        return self.choices[0].tokens

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @classmethod
    def from_wire(cls, given: Fields, payload: Buffer) -> Self:
        known = {item.name: given[item.name] for item in fields(cls) if item.name in given}
        return cls([Choice.from_wire(choice) for choice in unpack_choices(payload)], **known)


def join_choices(packed: Sequence[bytes]) -> list[Buffer]:
    """A result's payload, from each choice in MessagePack."""
    return [msgpack.Packer().pack_array_header(len(packed)), *packed]


def unpack_choices(payload: Buffer, hook: Callable[[Fields], Fields] | None = None) -> list[Fields]:
    """`hook` is given each map on the way, and returns it."""
    choices: list[Fields] = msgpack.unpackb(payload, object_hook=hook)
    return choices


def _prompt(given: Any) -> str | Sequence[int]:
    # A numpy array, without importing numpy.
    prompt = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(prompt, str | list | tuple):
        raise _invalid(f"'prompt' must be text or a list of token ids, not {prompt!r:.60}")
    if not prompt:
        raise _invalid("'prompt' is empty")
    if isinstance(prompt, str):
        _check_sendable("prompt", prompt)
        return prompt
    if len(prompt) > MOST_TOKENS:
        raise _invalid(f"'prompt' has {len(prompt)} tokens, more than any context")
    if set(map(type, prompt)) != {int} or min(prompt) < 0 or max(prompt) > _LARGEST_ID:
        wrong = next(t for t in prompt if type(t) is not int or not 0 <= t <= _LARGEST_ID)
        raise _invalid(f"'prompt' holds {wrong!r:.60}, which is no token id")
    return prompt


def _check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not all(isinstance(m, dict) for m in messages):
        raise _invalid(f"'messages' must be a list of maps, not {messages!r:.60}")
    if not messages:
        raise _invalid("'messages' is empty")
    _check_sendable("messages", messages)


def _check_sendable(name: str, value: object) -> None:
    """A frame would spell a lone surrogate out as an escape, and so change the text."""
    try:
        msgpack.unpackb(msgpack.packb(value))
    except UnicodeEncodeError as error:
        code = ord(error.object[error.start])
        raise _invalid(
            f"{name!r} holds the lone surrogate U+{code:04X}, which is no character"
        ) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise _invalid(f"{name!r} must be plain data: {error}") from None


def _stop_strings(given: object) -> tuple[str, ...]:
    stops = (given,) if isinstance(given, str) else given
    if not isinstance(stops, list | tuple) or not all(isinstance(s, str) for s in stops):
        raise _invalid(f"'stop' must be a string or a list of strings, not {given!r:.60}")
    if len(stops) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in stops):
        raise _invalid(
            f"'stop' takes at most {MOST_STOPS} strings of {LONGEST_STOP} characters; "
            f"got {len(stops)}, the longest with {max(map(len, stops))}"
        )
    _check_sendable("stop", stops)
    return tuple(filter(None, stops))


def _biases(given: object) -> dict[str, float]:
    if not isinstance(given, Mapping) or len(given) > MOST_TOKENS:
        raise _invalid(f"'logit_bias' must map token ids to numbers, not {given!r:.60}")
    biases = {}
    for key, bias in given.items():
        token = str(key)
        if not (token.isascii() and token.isdecimal() and len(token) <= 10):
            raise _invalid(f"'logit_bias' has the key {key!r:.60}, which is no token id")
        _check_number("logit_bias", bias, -100, 100)
        biases[str(int(token))] = bias
    return biases


def _check_whole_number(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        limit = f"of at least {least}" if most == 2**62 else f"from {least} to {most}"
        raise _invalid(f"{name!r} must be a whole number {limit}, not {value!r:.60}")


def _check_number(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise _invalid(f"{name!r} must be a number from {least} to {most}, not {value!r:.60}")


def _invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)
