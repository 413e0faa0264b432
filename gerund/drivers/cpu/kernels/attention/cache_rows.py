"""Finds each token's cache and its place there, and appends the token's keys and values."""

from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory
from gerund.drivers.cpu.dsl import Pointer, Val, select
from gerund.drivers.cpu.kernels.attention.rotary import Rotation, copy_features
from gerund.drivers.cpu.tile import TileCode
from gerund.drivers.kv_buffer import HEADER_WORDS, Header
from gerund.graph import DType
from gerund.graph.dtypes import INT32, INT64
from gerund.ops.grouped_attention import Settings, describe_bad_length, describe_bad_position

# A fault's detail is the wrong number, doubled, plus one of these.
_BAD_LENGTH, _BAD_POSITION = range(2)
_LARGEST_DETAIL = 2**61


def explain_fault(detail: int) -> str:
    number, kind = divmod(detail, 2)
    return describe_bad_position(number) if kind == _BAD_POSITION else describe_bad_length(number)


class TokenHeads(Arguments):
    """A tensor with heads for each of the step's tokens. Strides are in elements."""

    start: Memory
    row_stride: Integer
    head_stride: Integer
    token_stride: Integer


class CacheArguments(Arguments):
    # The elements of two `KvBuffer`.
    keys: Memory
    values: Memory
    # Tokens are numbered through the batch, `length` to a row. A tile has `per_tile` of them.
    tokens: Integer
    per_tile: Integer
    length: Integer
    # The positions in the past and in the present tensors.
    past: Integer
    present: Integer
    # The rest are GroupQueryAttention's inputs.
    seqlens_k: Memory
    total_sequence_length: Memory
    query_seqlens: Memory
    position_ids: Memory
    cos: Memory
    sin: Memory
    # The shape of `cos` and `sin`.
    rotary_positions: Integer
    rotated_pairs: Integer


@dataclass(frozen=True)
class CacheSpec:
    dtype: DType
    shared_heads: int
    depth: int
    features: int
    # None for the exporters' Concat, where every row has the whole past.
    grouped: Settings | None = None
    has_position_ids: bool = False
    has_query_seqlens: bool = False


def _header(elements: Pointer, word: Header) -> Val:
    return elements.view(INT64)[word - HEADER_WORDS]


def is_shared_step(a: CacheArguments) -> Val:
    return _header(a.keys.of(INT64), Header.TOKENS) != 0


class Token:
    """One token of the step. Nothing but `is_valid` may be used unless that holds."""

    def __init__(self, k: TileCode, spec: CacheSpec, a: CacheArguments, index: Val) -> None:
        self._spec, self._a = spec, a
        self.row, self.offset = divmod(index, a.length)
        self.is_shared = is_shared_step(a)
        start, end, is_valid = self._extent() if spec.grouped else (a.past, a.present, a.past >= 0)
        position, buffers = k.variable(start + self.offset), [a.keys, a.values]
        addresses = [k.variable(buffer.of(INT64).address) for buffer in buffers]
        with k.when(self.is_shared):
            entry = Pointer.at(_header(a.keys.of(INT64), Header.TOKENS), INT64) + index * 2
            position.value = entry[1]
            for address, buffer in zip(addresses, buffers, strict=True):
                sequences = Pointer.at(_header(buffer.of(INT64), Header.SEQUENCES), INT64)
                address.value = sequences[entry[0]]
        self.position = position.value
        # How many positions the token's row has once the step is done.
        self.end = select(self.is_shared, self.position + 1, end)
        self.is_valid = self.is_shared | is_valid
        self._keys, self._values = (Pointer.at(x.value, spec.dtype) for x in addresses)
        self._buffer_row = select(self.is_shared, 0, self.row)

    def _extent(self) -> tuple[Val, Val, Val]:
        a = self._a
        end = a.seqlens_k.of(INT32)[self.row].to(INT64) + 1
        count = end.at_most(a.length)
        if self._spec.has_query_seqlens:
            count = a.query_seqlens.of(INT32)[self.row].to(INT64)
        start = end - count
        is_valid = (end >= 1) & (end <= self._total()) & (count >= 0) & (count <= a.length)
        return start, end, is_valid & (start >= 0) & (start <= a.past.at_most(a.present - a.length))

    def _total(self) -> Val:
        return self._a.total_sequence_length.of(INT32)[0].to(INT64)

    def keys(self, head: Val) -> Pointer:
        """Position 0 of that head in the token's own cache."""
        return self._head(self._keys, head, self._spec.depth)

    def values(self, head: Val) -> Pointer:
        return self._head(self._values, head, self._spec.features)

    def _head(self, elements: Pointer, head: Val, size: int) -> Pointer:
        number = self._buffer_row * self._spec.shared_heads + head
        return elements + number * _header(elements, Header.CAPACITY) * size

    def within(self, tensor: TokenHeads, head: Val) -> Pointer:
        place = self.row * tensor.row_stride + self.offset * tensor.token_stride
        return tensor.start.of(self._spec.dtype) + (place + head * tensor.head_stride)

    def visible_keys(self) -> tuple[Val, Val]:
        """The first position that the token attends to, and the one after the last."""
        settings = self._spec.grouped
        stop = self.end.at_most(self.position + 1) if settings and settings.causal else self.end
        window = settings.window if settings else 0
        return (stop - window).at_least(0) if window else stop.like(0), stop

    def rotary_position(self) -> Val:
        if not self._spec.has_position_ids:
            return self.position
        ids = self._a.position_ids.of(INT64)
        is_prompt = (self._total() == self._a.length) & ~self.is_shared
        return select(is_prompt, ids[0] + self.offset, ids[self.row * self._a.length + self.offset])

    def rotate(self, k: TileCode, source: Pointer, target: Pointer) -> None:
        """Copy a head of the query or the key, rotated if the node says so."""
        spec, a = self._spec, self._a
        if not (spec.grouped and spec.grouped.rotary):
            return copy_features(k, source, target, 0, spec.depth)
        start = self.rotary_position() * a.rotated_pairs
        cos, sin = a.cos.of(spec.dtype) + start, a.sin.of(spec.dtype) + start
        rotation = Rotation(cos, sin, a.rotated_pairs, spec.grouped.interleaved)
        rotation.apply(k, source, target, spec.depth)


class AppendArguments(Arguments):
    cache: CacheArguments
    key: TokenHeads
    value: TokenHeads


@dataclass(frozen=True)
class Append:
    """Checks the lengths and positions of some tokens, and writes their keys and values."""

    cache: CacheSpec

    def emit(self, k: TileCode, a: AppendArguments) -> None:
        spec, first = self.cache, k.tile * a.cache.per_tile
        for index in k.range(first, (first + a.cache.per_tile).at_most(a.cache.tokens)):
            token = Token(k, spec, a.cache, index)
            with k.when(self._check(k, a.cache, token)):
                for head in k.range(spec.shared_heads):
                    keys, values = token.keys(head), token.values(head)
                    token.rotate(k, token.within(a.key, head), keys + token.position * spec.depth)
                    target = values + token.position * spec.features
                    copy_features(k, token.within(a.value, head), target, 0, spec.features)
                    if spec.grouped:
                        self._pad(k, a.cache, token, keys, a.cache.keys.of(INT64))
                        self._pad(k, a.cache, token, values, a.cache.values.of(INT64))

    def _check(self, k: TileCode, a: CacheArguments, token: Token) -> Val:
        with k.when(~token.is_valid, likely=False):
            k.fault((token.end - 1) * 2 + _BAD_LENGTH)
        if not (self.cache.grouped and self.cache.grouped.rotary):
            return token.is_valid
        position = token.rotary_position()
        has_angles = (position >= 0) & (position < a.rotary_positions)
        with k.when(token.is_valid & ~has_angles, likely=False):
            shown = position.at_least(-_LARGEST_DETAIL).at_most(_LARGEST_DETAIL)
            k.fault(shown * 2 + _BAD_POSITION)
        return token.is_valid & has_angles

    def _pad(
        self, k: TileCode, a: CacheArguments, token: Token, head: Pointer, elements: Pointer
    ) -> None:
        """A row that is shorter than the present tensor ends in zeros."""
        with k.when((token.offset == a.length - 1) & ~token.is_shared):
            start = (token.position + 1).at_least(_header(elements, Header.SETTLED))
            for i, lanes in k.vectors(start * self.cache.depth, a.present * self.cache.depth):
                head.store(i, 0, lanes)
