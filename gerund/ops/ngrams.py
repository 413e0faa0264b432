"""TfIdfVectorizer, which counts runs of words or of integers."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gerund.graph import Array, DType, Node, Shape
from gerund.graph.dtypes import FLOAT32, INT64, STRING
from gerund.ops.classical.attributes import listed
from gerund.ops.classical.predictors import by_rows
from gerund.ops.core.decoding import once_per_node
from gerund.ops.core.operator import Operand, Operator
from gerund.ops.core.rules import INDEX_TYPES, choice, common_dtype, operands


class _Vocabulary(NamedTuple):
    # For each length that is counted, the number of each n-gram.
    numbers: Mapping[int, Mapping[tuple[Any, ...], int]]
    # Each n-gram's column and weight.
    columns: Array
    weights: Array
    width: int


@once_per_node
def _vocabulary_of(node: Node) -> _Vocabulary:
    is_text = common_dtype(node, allowed=INDEX_TYPES | {STRING}) == STRING
    name, dtype = ("pool_strings", STRING) if is_text else ("pool_int64s", INT64)
    pool, starts = listed(node, name, dtype).tolist(), listed(node, "ngram_counts", INT64).tolist()
    numbers, count = {}, 0
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ValueError(f"items {start} to {end} of {name} are not whole {length}-grams")
        grams = [tuple(pool[at : at + length]) for at in range(start, end, length)]
        if grams and node.attrs["min_gram_length"] <= length <= node.attrs["max_gram_length"]:
            numbers[length] = {gram: number for number, gram in enumerate(grams, count)}
        count += len(grams)
    columns = listed(node, "ngram_indexes", INT64)
    if not 0 < count <= len(columns) or columns.min() < 0:
        raise ValueError(f"ngram_indexes does not give a column to each of {count} n-grams")
    weights = np.ones(len(columns), FLOAT32)
    if choice(node, "mode", "TF", "IDF", "TFIDF") != "TF" and len(listed(node, "weights")):
        weights = listed(node, "weights", FLOAT32, len(columns))
    return _Vocabulary(numbers, columns, weights, int(columns.max()) + 1)


def _dtype(node: Node) -> DType:
    return _vocabulary_of(node).weights.dtype


def _shape(node: Node, x: Operand) -> Shape:
    if len(x.shape) > 2:
        raise ValueError(f"its input has rank {len(x.shape)}, but needs rank 2 or less")
    return (*x.shape[:-1], _vocabulary_of(node).width)


def _found(vocabulary: _Vocabulary, row: list[Any], most_skipped: int) -> Iterator[int]:
    for length, numbers in vocabulary.numbers.items():
        farthest = 1 if length == 1 else min(most_skipped + 1, len(row) // (length - 1))
        for stride in range(1, farthest + 1):
            grams = zip(*(row[place * stride :] for place in range(length)), strict=False)
            yield from (number for number in map(numbers.get, grams) if number is not None)


def _count(node: Node, x: Array) -> Array:
    shape, vocabulary = _shape(node, *operands(x)), _vocabulary_of(node)
    rows = np.atleast_2d(x).tolist()
    result = np.zeros((len(rows), vocabulary.width), FLOAT32)
    for target, row in zip(result, rows, strict=True):
        found = np.fromiter(_found(vocabulary, row, node.attrs["max_skip_count"]), np.intp)
        if node.attrs["mode"] == "IDF":
            target[vocabulary.columns[found]] = vocabulary.weights[found]
        else:
            np.add.at(target, vocabulary.columns[found], vocabulary.weights[found])
    return result if len(shape) == 2 else result[0]


OPERATORS = (Operator("TfIdfVectorizer", _shape, _count, _dtype, cut=by_rows),)
