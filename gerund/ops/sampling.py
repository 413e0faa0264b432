"""Operators that draw random numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from gerund.graph import Array, DType, Node, Shape
from gerund.graph.dtypes import BOOL, FLOAT32, FLOAT_TYPES, INT32
from gerund.ops.core.operator import Operand, Operator
from gerund.ops.core.rules import (
    common_dtype,
    dtype_attribute,
    expect_rank,
    expect_single,
    required,
    same_shape,
    sizes_of,
)
from gerund.ops.core.special import softmax

_Draw = Callable[[Node, Generator, tuple[int, ...]], Array]


def _seeded(node: Node, rng: Generator) -> Generator:
    """A node with a `seed` attribute draws the same numbers in every run."""
    if "seed" not in node.attrs:
        return rng
    return np.random.default_rng(int(np.float64(node.attrs["seed"]).view(np.uint64)))


def _normal(node: Node, rng: Generator, shape: tuple[int, ...]) -> Array:
    precise = node.output.dtype == np.float64
    noise = rng.standard_normal(shape, np.float64 if precise else np.float32)
    return np.asarray(noise * node.attrs.get("scale", 1.0) + node.attrs.get("mean", 0.0))


def _uniform(node: Node, rng: Generator, shape: tuple[int, ...]) -> Array:
    low, high = node.attrs.get("low", 0.0), node.attrs.get("high", 1.0)
    return np.asarray(low + (high - low) * rng.random(shape))


def _sources(name: str, draw: _Draw) -> tuple[Operator, Operator]:
    return (
        Operator(
            name,
            lambda node: sizes_of(required(node, "shape")),
            lambda node, rng: draw(node, _seeded(node, rng), tuple(node.attrs["shape"])),
            dtype_attribute(FLOAT32),
            random=True,
        ),
        Operator(
            f"{name}Like",
            same_shape,
            lambda node, x, rng: draw(node, _seeded(node, rng), x.shape),
            dtype_attribute(),
            random=True,
        ),
    )


def _multinomial_shape(node: Node, logits: Operand) -> Shape:
    expect_rank(logits.shape, 2, "the input")
    return sizes_of((logits.shape[0], node.attrs.get("sample_size", 1)))


def _multinomial(node: Node, logits: Array, rng: Generator) -> Any:
    bounds = softmax(logits.astype(np.float64), 1).cumsum(1)[:, :-1]
    draws = _seeded(node, rng).random((len(logits), node.attrs.get("sample_size", 1)))
    return np.array(
        [row.searchsorted(points, "right") for row, points in zip(bounds, draws, strict=True)]
    ).reshape(draws.shape)


def _dropout_shape(
    node: Node, x: Operand, ratio: Operand | None = None, training: Operand | None = None
) -> Shape:
    expect_single(ratio, "ratio")
    expect_single(training, "training_mode")
    return x.shape


def _dropout_dtype(node: Node) -> list[DType]:
    dtype = common_dtype(node, (0,), FLOAT_TYPES)
    return [dtype, BOOL if node.opset >= 10 else dtype]


def _dropout(
    node: Node,
    x: Array,
    ratio: Array | None = None,
    training: Array | None = None,
    *,
    rng: Generator,
) -> list[Array]:
    if training is None or not training.item():
        return [x, np.ones(x.shape, BOOL)]
    share = 0.5 if ratio is None else float(ratio.item())
    if not 0 <= share < 1:
        raise ValueError(f"ratio is {share}, outside [0, 1)")
    # ONNX's own tests fix the generator behind an integer seed to be numpy's legacy one.
    source = np.random.RandomState(node.attrs["seed"] % 2**32) if "seed" in node.attrs else rng
    kept = np.asarray(source.uniform(size=x.shape) >= share)
    return [x * kept / (1 - share), kept]


OPERATORS = (
    *_sources("RandomNormal", _normal),
    *_sources("RandomUniform", _uniform),
    Operator(
        "Bernoulli",
        same_shape,
        lambda node, p, rng: _seeded(node, rng).random(p.shape) < p,
        dtype_attribute(),
        random=True,
    ),
    Operator("Multinomial", _multinomial_shape, _multinomial, dtype_attribute(INT32), random=True),
    Operator("Dropout", _dropout_shape, _dropout, _dropout_dtype, random=True),
)
