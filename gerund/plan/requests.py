"""Turns what a request gives a segment into the inputs of a size program."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from gerund.graph import Array, Dim, Symbol, Value
from gerund.graph.dtypes import FLOAT32, FLOAT64, LARGEST_WHOLE_FLOAT
from gerund.graph.traced import SizeProgram, current
from gerund.ops.core.rules import INDEX_TYPES
from gerund.plan.segments import Segment
from gerund.plan.tasks import Sizes

_LARGEST_TRACED_KEY = 64


def flatten(
    segment: Segment, shapes: Sequence[Sizes], arrays: Mapping[Value, Array]
) -> tuple[Hashable, list[int]]:
    """What must be equal for two requests to share a size program, and that program's inputs."""
    form: list[Hashable] = []
    numbers: list[int] = []
    for shape in shapes:
        form.append(len(shape))
        numbers += shape
    for value in segment.keys:
        key = arrays[value]
        if _is_traceable(key):
            form.append(key.shape)
            numbers += map(int, key.ravel().tolist())
        else:
            form.append((key.shape, key.tobytes()))
    return tuple(form), numbers


def traced_inputs(
    sizes: SizeProgram, segment: Segment, shapes: Sequence[Sizes], arrays: Mapping[Value, Array]
) -> tuple[list[Sizes], dict[Value, Array]]:
    """The shapes and keys again, in the inputs of a program that was given `flatten`'s numbers."""
    numbers = iter(sizes.inputs)
    alike: dict[tuple[Symbol, int], int] = {}

    def simplest(size: int, declared: Dim | None) -> int:
        # Nearly every rule has a case for 0 and 1, and a plain integer costs no instructions.
        if current(size) < 2 or isinstance(declared, int):
            return int(size)
        if declared is None:
            return size
        first = alike.setdefault((declared, current(size)), size)
        return first if first == size else size

    traced: dict[Value, Sizes] = {}
    for value, shape in zip(segment.inputs, shapes, strict=True):
        declared = value.shape if value.shape and value.rank == len(shape) else [None] * len(shape)
        traced[value] = tuple([simplest(next(numbers), dim) for dim in declared])
    for value in segment.keys:
        traced[value] = arrays[value].shape
    return list(traced.values()), {v: _traced_key(arrays[v], numbers) for v in segment.keys}


def _is_traceable(key: Array) -> bool:
    if key.dtype in (FLOAT32, FLOAT64) and key.size == 1:
        # Such as the end of a Range of floats.
        return bool(0 < key.item() <= LARGEST_WHOLE_FLOAT and key.item().is_integer())
    return key.dtype in INDEX_TYPES and 0 < key.size <= _LARGEST_TRACED_KEY


def _traced_key(key: Array, numbers: Iterator[int]) -> Array:
    if not _is_traceable(key):
        # The plan may keep views of its keys, and the caller may overwrite the originals.
        return key.copy()
    return np.fromiter(numbers, object, key.size).reshape(key.shape)
