"""Made-up inputs that ordinary models accept."""

from collections.abc import Mapping, Sequence

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph.conversion import is_float
from gerund.graph.dtypes import STRING, Array, DType, dtype_named
from gerund.runtime.api import TensorSpec

_LENGTH = 16
_WORDS = ("one", "good", "day", "red", "house", "the", "sea")
# By the usual names of sizes; the first match counts.
_USUAL_SIZES = (("batch", 1), ("channel", 3), ("height", 224), ("width", 224))


def random_inputs(
    specs: Sequence[TensorSpec],
    given: Mapping[str, Array],
    shapes: Mapping[str, tuple[int, ...]],
    seed: int,
) -> dict[str, Array]:
    """Values for the required inputs that are not `given`, with sizes that agree with theirs."""
    known = {**shapes, **{name: array.shape for name, array in given.items()}}
    sizes = {
        dim: size
        for spec in specs
        for dim, size in zip(spec.shape or (), known.get(spec.name, ()), strict=False)
        if isinstance(dim, str) and dim != "?"
    }
    generator = np.random.default_rng(seed)
    made = {}
    for spec in specs:
        if spec.name in given or (spec.optional and spec.name not in shapes):
            continue
        shape = shapes[spec.name] if spec.name in shapes else _choose_shape(spec, sizes)
        made[spec.name] = _fill(spec.name.lower(), dtype_named(spec.dtype), shape, generator)
    return made


def _choose_shape(spec: TensorSpec, sizes: dict[str, int]) -> tuple[int, ...]:
    if spec.shape is None:
        message = f"input {spec.name!r} takes any rank: choose with --shape {spec.name}=1x16"
        raise GerundError(Code.INVALID_ARGUMENT, message)
    shape = []
    for axis, dim in enumerate(spec.shape):
        if isinstance(dim, int):
            shape.append(dim)
        else:
            usual = _usual_size(dim.lower(), axis)
            shape.append(usual if dim == "?" else sizes.setdefault(dim, usual))
    return tuple(shape)


def _usual_size(dim: str, axis: int) -> int:
    # A decoder's cache starts empty, so that a mask over past and present fits the tokens.
    if "past" in dim and "+" not in dim:
        return 0
    return next((size for word, size in _USUAL_SIZES if word in dim), _LENGTH if axis else 1)


def _fill(name: str, dtype: DType, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    if dtype == STRING:
        return np.array(_WORDS, STRING)[generator.integers(0, len(_WORDS), shape), ...]
    if "mask" in name:
        return np.ones(shape, dtype)
    if is_float(dtype):
        # Positive, for logarithms, roots and divisors.
        return generator.uniform(0.01, 1, shape).astype(dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype, order="C")
    if "length" in name:
        return np.full(shape, _LENGTH).astype(dtype)
    if dtype == np.uint8:
        return generator.integers(0, 256, shape).astype(dtype)
    # Integers are mostly indices, and 0 and 1 are in range of any table worth having.
    return generator.integers(0, 2, shape).astype(dtype)
