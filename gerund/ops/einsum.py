"""Einstein summation."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from gerund.graph import Array, Dim, Node, Shape, format_shape
from gerund.ops.core.cuts import UNDECIDED, result_shape
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import NUMBERS, broadcast, required

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

# A letter's code point, or a negative position among the axes that "..." stands for.
_Label = int


def _term_labels(term: str, rank: int | None, spread: int = 0) -> list[_Label]:
    """The label of each axis. For the output, which has no given rank, "..." is `spread` axes."""
    match = _TERM.fullmatch(term)
    if not match:
        raise ValueError(f"the equation's term {term!r} is not letters with at most one '...'")
    before, dots, after = match.groups()
    if rank is not None:
        spread = rank - len(before) - len(after)
        if spread < 0 or (spread and not dots):
            raise ValueError(f"the term {term!r} does not fit an input of rank {rank}")
    return [*map(ord, before), *range(-spread if dots else 0, 0), *map(ord, after)]


def _labels(node: Node, ranks: Sequence[int]) -> tuple[list[list[_Label]], list[_Label]]:
    left, arrow, right = required(node, "equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ValueError(f"the equation has {len(terms)} terms for {len(ranks)} inputs")
    inputs = list(map(_term_labels, terms, ranks))
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        return inputs, sorted(label for label, count in counts.items() if label < 0 or count == 1)
    output = _term_labels(right, None, sum(label < 0 for label in counts))
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise ValueError(f"the output {right!r} repeats a letter or has one that no input has")
    return inputs, output


def _einsum_shape(node: Node, *inputs: Operand) -> Shape:
    terms, output = _labels(node, [len(x.shape) for x in inputs])
    sizes: dict[_Label, Shape] = {}
    try:
        for labels, x in zip(terms, inputs, strict=True):
            for label, size in zip(labels, x.shape, strict=True):
                sizes[label] = broadcast(sizes.get(label, ()), (size,))
    except ValueError as error:
        shapes = ", ".join(format_shape(x.shape) for x in inputs)
        raise ValueError(f"{shapes} do not fit {node.attrs['equation']!r}") from error
    return tuple(sizes[label][0] for label in output)


def _einsum(node: Node, *inputs: Array) -> Array:
    terms, output = _labels(node, [x.ndim for x in inputs])
    numbers = {label: i for i, label in enumerate({label for term in terms for label in term})}
    arguments: list[Array | list[int]] = []
    for x, term in zip(inputs, terms, strict=True):
        arguments += [x, [numbers[label] for label in term]]
    return np.asarray(np.einsum(*arguments, [numbers[label] for label in output], optimize=True))


def _einsum_cuts(node: Node, *inputs: Operand) -> Iterator[Cut]:
    terms, output = _labels(node, [len(x.shape) for x in inputs])
    for axis, (label, size) in enumerate(zip(output, result_shape(node), strict=True)):
        axes = tuple(
            _labelled_axis(t, x.shape, label, size) for t, x in zip(terms, inputs, strict=True)
        )
        if UNDECIDED not in axes:
            yield Cut(axes, axis)


def _labelled_axis(term: list[_Label], shape: Shape, label: _Label, size: Dim) -> int | None:
    if label not in term:
        return None
    axis = term.index(label)
    if term.count(label) > 1 or shape[axis] not in (1, size):
        return UNDECIDED
    return None if shape[axis] == 1 else axis


OPERATORS = (Operator("Einsum", _einsum_shape, _einsum, NUMBERS, cut=_einsum_cuts),)
