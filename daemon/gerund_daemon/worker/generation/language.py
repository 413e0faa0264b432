"""What generation needs of a model's tokenizer and settings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from gerund.errors import Code, GerundError


class Language(Protocol):
    """Its methods raise `GerundError` for text that they cannot take."""

    @property
    def context(self) -> int | None:
        """The most tokens that a sequence may have, if the model says."""

    @property
    def stop_tokens(self) -> Collection[int]: ...

    def encode_prompt(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The conversation, and what begins the assistant's next turn."""

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens, and with U+FFFD for a character whose bytes are not all there."""

    def token_bytes(self, token: int, /) -> bytes: ...


class BareTokens:
    """The language of a model that came without a tokenizer: ids in, ids out, and no text."""

    context = None
    stop_tokens = ()

    def encode_prompt(self, text: str) -> NoReturn:
        raise _no_tokenizer()

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> NoReturn:
        raise _no_tokenizer()

    def decode(self, ids: Sequence[int]) -> str:
        return ""

    def token_bytes(self, token: int, /) -> bytes:
        return b""


def _no_tokenizer() -> GerundError:
    return GerundError(
        Code.INVALID_ARGUMENT,
        "this model has no tokenizer; give the prompt as token ids, or load the model's folder",
    )
