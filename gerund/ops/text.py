"""Operators that change, match and split strings. Regular expressions are RE2's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gerund.graph import Array, DType, Node, Shape, Symbol
from gerund.graph.dtypes import BOOL, INT64, STRING
from gerund.ops.core.cuts import broadcast_cuts
from gerund.ops.core.decoding import once_per_node
from gerund.ops.core.operator import DTypeRule, Operand, Operator
from gerund.ops.core.rules import (
    broadcast_shape,
    choice,
    common_dtype,
    differ,
    operands,
    required,
    same_shape,
    typed,
)

_TEXT = frozenset({STRING})
_ASCII_LOCALES = ("C", "POSIX")
_DOTLESS_I_LOCALES = ("tr", "az")
_START_MARK, _END_MARK = "\x02", "\x03"


def _reading(decode: Callable[[Node], object], result: DType) -> DTypeRule:
    """The type rule of an operator on strings, which also checks its attributes."""

    def rule(node: Node) -> DType:
        common_dtype(node, allowed=_TEXT)
        decode(node)
        return result

    return rule


def _ragged_shape(node: Node, x: Operand) -> Shape:
    return (*x.shape, Symbol.unknown())


def _padded(rows: Sequence[list[str]], shape: tuple[int, ...], filler: str) -> Array:
    result = np.empty((len(rows), max(map(len, rows), default=0)), STRING)
    result.fill(filler)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result.reshape(*shape, result.shape[1])


def _recased(text: str, *, upper: bool, locale: str) -> str:
    """A character at a time and one for one, as the C library does. So ß stays as it is."""
    if locale in _ASCII_LOCALES:
        return (text.encode().upper() if upper else text.encode().lower()).decode()
    if locale[:2] in _DOTLESS_I_LOCALES:
        text = text.replace("i", "\u0130") if upper else text.replace("I", "\u0131")
    if text.isascii():
        return text.upper() if upper else text.lower()
    if upper:
        return "".join(next(u for u in (c.upper(), c.title(), c) if len(u) == 1) for c in text)
    return "".join(c.lower()[0] for c in text)


class _Normalizer(NamedTuple):
    stopwords: frozenset[str]
    # What is done to a string before it is looked up in `stopwords`, and before it is output.
    fold: Callable[[str], str]
    change: Callable[[str], str]


@once_per_node
def _normalizer_of(node: Node) -> _Normalizer:
    recased = partial(_recased, locale=node.attrs.get("locale", ""))
    action = choice(node, "case_change_action", "NONE", "LOWER", "UPPER")
    stopwords = node.attrs.get("stopwords", ())
    ignores_case = stopwords and not node.attrs.get("is_case_sensitive")
    fold: Callable[[str], str] = partial(recased, upper=False) if ignores_case else str
    change = str if action == "NONE" else partial(recased, upper=action == "UPPER")
    return _Normalizer(frozenset(map(fold, stopwords)), fold, change)


def _normalized_shape(node: Node, x: Operand) -> Shape:
    if len(x.shape) not in (1, 2) or differ((1, *x.shape)[-2], 1):
        raise ValueError("its input is neither a vector nor a single row")
    return (*x.shape[:-1], Symbol.unknown()) if _normalizer_of(node).stopwords else x.shape


def _normalize(node: Node, x: Array) -> Array:
    _normalized_shape(node, *operands(x))
    stopwords, fold, change = _normalizer_of(node)
    kept = [change(text) for text in x.flat if fold(text) not in stopwords]
    return np.array(kept or [""] * bool(stopwords), STRING).reshape(*x.shape[:-1], -1)


def _compiled(pattern: str, *, longest: bool) -> Any:
    """Matches UTF-8 bytes, in time that is linear in their number."""
    # Few models need it, so a worker does not import it to start.
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors, options.never_capture = longest, False, True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(f"RE2 refuses the expression {pattern!r:.200}: {reason:.200}") from None


@once_per_node
def _pattern_of(node: Node) -> Any:
    return _compiled(required(node, "pattern"), longest=False)


def _full_match(node: Node, x: Array) -> Array:
    matches = (_pattern_of(node).fullmatch(text.encode()) is not None for text in x.flat)
    return np.fromiter(matches, BOOL, x.size).reshape(x.shape)


def _after_character(text: bytes, at: int) -> int:
    at += 1
    while at < len(text) and text[at] & 0xC0 == 0x80:
        at += 1
    return at


def _matches(pattern: Any, shortest: int, text: str) -> Iterator[str]:
    content, at = text.encode(), 0
    while at < len(content) and (found := pattern.search(content, at)):
        start, at = found.span()
        token = content[start:at].decode()
        if len(token) >= shortest:
            yield token
        else:
            at = _after_character(content, start)


def _between(pattern: Any, text: str) -> Iterator[str]:
    """A separator that matches nothing at some place takes the character there."""
    content, at = text.encode(), 0
    while at < len(content) and (found := pattern.search(content, at)):
        start, end = found.span()
        yield content[at:start].decode()
        at = end if end > start else _after_character(content, start)
    yield content[at:].decode()


def _separated(separators: Sequence[Any], shortest: int, text: str) -> list[str]:
    tokens = [text]
    for pattern in separators:
        tokens = [t for part in tokens for t in _between(pattern, part) if len(t) >= shortest]
    return tokens


@once_per_node
def _tokenizer_of(node: Node) -> Callable[[str], Any]:
    separators, expression = node.attrs.get("separators"), node.attrs.get("tokenexp")
    shortest = node.attrs["mincharnum"]
    if not (separators or expression):
        raise ValueError("it needs separators or a tokenexp")
    by_character = separators == [""] if separators else expression == "."
    if shortest < 1 or (by_character and shortest > 1):
        raise ValueError(f"mincharnum cannot be {shortest}")
    if by_character:
        return iter
    if separators:
        return partial(_separated, [_compiled(s, longest=True) for s in separators], shortest)
    return partial(_matches, _compiled(str(expression), longest=True), shortest)


def _tokenize(node: Node, x: Array) -> Array:
    rows = [list(_tokenizer_of(node)(text)) for text in x.flat]
    if node.attrs["mark"] and any(rows):
        rows = [[_START_MARK, *row, _END_MARK] for row in rows]
    return _padded(rows, x.shape, node.attrs["pad_value"])


def _pieces(text: str, delimiter: str, most_splits: int) -> list[str]:
    """Without a delimiter, runs of spaces separate. Tabs and line ends do not, in ONNX Runtime."""
    if delimiter:
        return text.split(delimiter, most_splits) if text else []
    words = text.strip(" ").split(" ")
    starts = [at for at, word in enumerate(words) if word]
    if not 0 <= most_splits < len(starts):
        return [words[at] for at in starts]
    return [*(words[at] for at in starts[:most_splits]), " ".join(words[starts[most_splits] :])]


def _split(node: Node, x: Array) -> list[Array]:
    delimiter, most_splits = node.attrs.get("delimiter", ""), node.attrs.get("maxsplit", -1)
    rows = [_pieces(text, delimiter, most_splits) for text in x.flat]
    return [_padded(rows, x.shape, ""), np.array(list(map(len, rows)), INT64).reshape(x.shape)]


OPERATORS = (
    Operator(
        "RegexFullMatch", same_shape, _full_match, _reading(_pattern_of, BOOL), cut=broadcast_cuts
    ),
    Operator(
        "StringConcat", broadcast_shape, lambda node, a, b: a + b, typed(_TEXT), cut=broadcast_cuts
    ),
    Operator(
        "StringNormalizer",
        _normalized_shape,
        _normalize,
        _reading(_normalizer_of, STRING),
        data_dependent=True,
    ),
    Operator(
        "StringSplit",
        lambda node, x: [_ragged_shape(node, x), x.shape],
        _split,
        typed(_TEXT, result=[STRING, INT64]),
        data_dependent=True,
    ),
    Operator(
        "Tokenizer",
        _ragged_shape,
        _tokenize,
        _reading(_tokenizer_of, STRING),
        data_dependent=True,
        domain="com.microsoft",
    ),
)
