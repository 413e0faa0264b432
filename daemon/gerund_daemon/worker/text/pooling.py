"""One vector from those of a text's tokens, in sentence-transformers' ways."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import numpy as np

from gerund.graph import Array

# Each takes [tokens, features], without padding.
_POOLINGS: Mapping[str, Callable[[Array], Array]] = MappingProxyType(
    {
        "cls": lambda rows: rows[0],
        "max": lambda rows: rows.max(0),
        "mean": lambda rows: rows.sum(0) / len(rows),
        "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
        "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
        "lasttoken": lambda rows: rows[-1],
    }
)
_SHORTEST_NORM = 1e-12


def pooled(rows: Array, modes: Sequence[str]) -> Array:
    return np.concatenate([_POOLINGS[mode](rows) for mode in modes])


def normalized(vectors: Array) -> Array:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    result: Array = vectors / np.maximum(norms, _SHORTEST_NORM)
    return result
