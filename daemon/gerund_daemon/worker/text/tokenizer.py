"""A `tokenizer.json` through the `tokenizers` library, whose interface changed at release 1.0."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from gerund.errors import Code, GerundError

# Real text has about four. Anything past this cannot be meant to fit, and need not be tokenized.
MOST_CHARACTERS_PER_TOKEN = 32
# A Unicode noncharacter, which is reserved for a program's own use.
_BREAK = "\ufdd0"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a printable byte as itself, and number the rest from 256."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    """Never pads or truncates, whatever the file says. `special` adds to its special tokens."""

    def __init__(self, source: bytes, special: Collection[str] = ()) -> None:
        self._source = source
        try:
            self._plain = _finished(tokenizers.Tokenizer.from_str(source.decode()))
        # Before 1.0 the library raises no narrower class.
        except Exception as error:
            message = f"the model's tokenizer.json cannot be read: {error}"
            raise GerundError(Code.INVALID_MODEL, message) from None
        added = (
            self._plain.added_tokens
            if hasattr(self._plain, "added_tokens")
            else self._plain.get_added_tokens_decoder()
        )
        self._special = [t for t in added.values() if t.special or t.content in special]
        self.size: int = self._plain.get_vocab_size()

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """With `framed`, inside the special tokens that the tokenizer puts around a text."""
        return _encode(self._plain, text, framed)

    def encode_within(self, text: str, limit: int) -> tuple[list[int], bool]:
        """Framed and cut to `limit` tokens with its frame whole, and whether it was cut."""
        characters = limit * MOST_CHARACTERS_PER_TOKEN
        ids = self.encode(text[:characters], framed=True)
        # Only a text that is mostly blank has so few tokens in so many characters.
        if len(ids) < 2 * limit and len(text) > characters:
            characters *= MOST_CHARACTERS_PER_TOKEN
            ids = self.encode(text[:characters], framed=True)
        if len(ids) <= limit:
            return ids, len(text) > characters
        return ids[: limit - self._closing] + ids[len(ids) - self._closing :], True

    def escape(self, text: str) -> str:
        """The text with its special tokens broken, so that `encode_escaped` reads them as text."""
        return self._special_start.sub(rf"\g<0>{_BREAK}", text) if self._special else text

    def encode_escaped(self, text: str) -> list[int]:
        return _encode(self._mending if _BREAK in text else self._plain, text, False)

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out special tokens, and the ids with which a model rounds up its vocabulary."""
        known = [token for token in ids if self._plain.id_to_token(token) is not None]
        return str(self._plain.decode(known, skip_special_tokens=True))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._plain.token_to_id(token)
        return found

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        if (written := self._plain.id_to_token(token)) is None:
            return b""
        if byte := _BYTE_TOKEN.fullmatch(written):
            return bytes.fromhex(byte[1])
        # Decoders drop the space before a text's first token.
        once, twice = (self._plain.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        if "\ufffd" in once and all(character in _BYTE_ALPHABET for character in written):
            return bytes(_BYTE_ALPHABET[character] for character in written)
        return str(twice[len(once) :]).encode()

    @cached_property
    def _closing(self) -> int:
        """How many tokens of the frame follow the text."""
        bare, framed = (self.encode("a", framed=framed) for framed in (False, True))
        return framed[::-1].index(bare[-1]) if bare else 0

    @cached_property
    def _special_start(self) -> re.Pattern[str]:
        """Matches the first character of each special token, overlapping ones too."""
        names = "|".join(re.escape(token.content) for token in self._special)
        return re.compile(f"(?={names}).", re.DOTALL)

    @cached_property
    def _mending(self) -> Any:
        """A twin that takes the breaks out again, after it has looked for special tokens."""
        twin: Any = tokenizers.Tokenizer.from_str(self._source.decode())
        steps = [tokenizers.normalizers.Replace(_BREAK, "")]
        if twin.normalizer is not None:
            steps.append(twin.normalizer)
        twin.normalizer = tokenizers.normalizers.Sequence(steps)
        twin.add_special_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=False,
                    special=True,
                )
                for token in self._special
            ]
        )
        return _finished(twin)


def _finished(tokenizer: Any) -> Any:
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _encode(tokenizer: Any, text: str, framed: bool) -> list[int]:
    try:
        text.encode()
        ids: list[int] = tokenizer.encode(text, add_special_tokens=framed).ids
    except Exception as error:
        raise GerundError(Code.INVALID_ARGUMENT, f"cannot tokenize the text: {error}") from None
    return ids
