"""MurmurHash3, with which scikit-learn's FeatureHasher picks a column for a word."""

import struct

import numpy as np

from gerund.graph import Array, DType, Node
from gerund.graph.dtypes import INT32, STRING
from gerund.ops.core.cuts import broadcast_cuts
from gerund.ops.core.operator import Operator
from gerund.ops.core.rules import NUMBER_TYPES, common_dtype, same_shape

_UINT32 = np.dtype(np.uint32)
_HASHED_TYPES = frozenset({STRING, *(dtype for dtype in NUMBER_TYPES if dtype.itemsize >= 4)})
_WORD = 0xFFFFFFFF


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD


def _scrambled(word: int) -> int:
    return _rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD


def _murmur(content: bytes, seed: int) -> int:
    """The 32-bit form of Austin Appleby's hash."""
    whole, state = len(content) // 4 * 4, seed
    for (word,) in struct.iter_unpack("<I", content[:whole]):
        state = (_rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64) & _WORD
    state ^= _scrambled(int.from_bytes(content[whole:], "little")) ^ len(content)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ state >> shift) * factor & _WORD
    return state ^ state >> 16


def _dtype(node: Node) -> DType:
    common_dtype(node, allowed=_HASHED_TYPES)
    return _UINT32 if node.attrs.get("positive", 1) == 1 else INT32


def _hash(node: Node, x: Array) -> Array:
    seed = node.attrs.get("seed", 0) & _WORD
    contents = (item.encode() if x.dtype == STRING else item.tobytes() for item in x.flat)
    hashes = np.fromiter((_murmur(content, seed) for content in contents), _UINT32, x.size)
    return hashes.view(_dtype(node)).reshape(x.shape)


OPERATORS = (
    Operator("MurmurHash3", same_shape, _hash, _dtype, cut=broadcast_cuts, domain="com.microsoft"),
)
