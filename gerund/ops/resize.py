"""Resize and Upsample, one axis at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from gerund.graph import Array, Dim, Node, NotStatic, Shape, Symbol
from gerund.graph.traced import current
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    choice,
    normal_axes,
    operands,
    sizes_of,
    static,
    typed,
    unknown_shape,
    vector,
)

_TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip
_REPEATING_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn")
_REPEATING_FACTORS = (2, 4, 8, 16, 32)


class Taps(NamedTuple):
    """How one axis is resampled: `y[i] = sum(weights[i] * x[indices[i]])`."""

    indices: Array
    weights: Array
    # The output positions that get `extrapolation_value` instead.
    outside: Array


class _Stretch(NamedTuple):
    """One axis. Its scale is `grown / base`, a fraction so that ties round as they should."""

    output: Dim
    grown: Any = 1
    base: Any = 1
    region: tuple[float, float] = (0.0, 1.0)


def _mode(node: Node) -> str:
    return choice(node, "mode", "nearest", "linear", "cubic")


def blends(node: Node) -> bool:
    """Whether outputs mix several inputs. An unknown mode is left for the shape rule to refuse."""
    return bool(node.attrs.get("mode", "nearest") != "nearest")


def _transform(node: Node) -> str:
    if node.opset < 11 or node.op_type == "Upsample":
        return "asymmetric"
    return choice(node, "coordinate_transformation_mode", *_TRANSFORMS)


def _given(operand: Operand | None) -> Operand | None:
    return None if operand is None or 0 in operand.shape else operand


def _scaled(size: Dim, scale: float, region: tuple[float, float]) -> _Stretch:
    if not 0 < scale < math.inf:
        raise ValueError(f"the scale {scale} is not a positive number")
    if isinstance(size, Symbol):
        return _Stretch(size * int(scale) if scale.is_integer() else Symbol.unknown())
    # In float32, as in ONNX's own shape inference, 10 × 0.7 is 7.
    output = size * int(scale) if scale.is_integer() else int(np.float32(size * scale))
    return _Stretch(output, np.float32(scale), 1, region)


def _sized(
    node: Node, sizes: list[Dim], wanted: Shape, regions: list[tuple[float, float]]
) -> list[_Stretch]:
    policy = choice(node, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return list(map(_Stretch, wanted, wanted, sizes, regions))
    pick = min if policy == "not_larger" else max
    grown, base = pick(zip(wanted, sizes, strict=True), key=lambda pair: pair[0] / pair[1])
    return [
        _Stretch((2 * size * grown + base) // (2 * base), grown, base, region)
        for size, region in zip(sizes, regions, strict=True)
    ]


def _stretches(node: Node, x: Operand, *others: Operand | None) -> list[_Stretch]:
    if node.opset < 11 or node.op_type == "Upsample":
        others = (None, *(others or operands(np.array(node.attrs.get("scales", ()), np.float32))))
    roi, scales, sizes = map(_given, (*others, None, None, None)[:3])
    axes = normal_axes(node.attrs.get("axes") or range(len(x.shape)), len(x.shape))
    dims = [x.shape[axis] for axis in axes]
    regions = [(0.0, 1.0)] * len(axes)
    if _transform(node) == "tf_crop_and_resize":
        if roi is None or roi.shape != (2 * len(axes),):
            raise ValueError(f"tf_crop_and_resize needs a roi of {2 * len(axes)} numbers")
        regions = list(zip(*roi.array().reshape(2, -1).tolist(), strict=True))
    given = scales or sizes
    if given is None or (scales and sizes):
        raise ValueError("exactly one of scales and sizes must be given")
    if len(vector(given, "scales or sizes")) != len(axes):
        raise ValueError(f"scales or sizes has {given.shape[0]} entries for {len(axes)} axes")
    if scales:
        chosen = list(map(_scaled, dims, map(float, scales.array().tolist()), regions))
    else:
        chosen = _sized(node, dims, sizes_of(given.elements()), regions)
    stretches = [_Stretch(dim) for dim in x.shape]
    for axis, stretch in zip(axes, chosen, strict=True):
        if x.shape[axis] == 0 and isinstance(stretch.output, int) and stretch.output:
            raise ValueError(f"axis {axis} is empty, so it cannot grow")
        stretches[axis] = stretch
    return stretches


def _resize_shape(node: Node, x: Operand, *others: Operand | None) -> Shape:
    _mode(node)
    try:
        return tuple(stretch.output for stretch in _stretches(node, x, *others))
    except NotStatic:
        return unknown_shape(len(x.shape))


def _coordinates(node: Node, size: int, stretch: _Stretch) -> Array:
    """Where in the input each output position lies."""
    output, grown, base = int(stretch.output), stretch.grown, stretch.base
    transform = _transform(node)
    # A float32 scale such as 0.6 is meant as the decimal, which float32 arithmetic recovers.
    precision = np.float32 if isinstance(grown, np.float32) else np.float64
    index: Array = np.arange(output, dtype=precision)
    position: Any
    if transform == "asymmetric":
        position = index * base / grown
    elif transform == "tf_half_pixel_for_nn":
        position = (index + 0.5) * base / grown
    elif transform == "align_corners":
        position = index * (size - 1) / (output - 1) if output > 1 else index
    elif transform == "tf_crop_and_resize":
        start, end = stretch.region
        share = index / (output - 1) if output > 1 else index + 0.5
        position = (start + share * (end - start)) * (size - 1)
    elif transform == "pytorch_half_pixel" and output == 1:
        position = index
    else:
        position = (index + 0.5) * base / grown - 0.5
        if transform == "half_pixel_symmetric":
            position = position + size / 2 * (1 - output * base / (size * float(grown)))
    return np.asarray(position, np.float64)


def _nearest(node: Node, position: Array, scale: float) -> Any:
    if node.opset < 11 or node.op_type == "Upsample":
        mode = "floor" if scale >= 1 else "ceil"
    else:
        mode = choice(
            node, "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    if mode in ("floor", "round_prefer_ceil"):
        return np.floor(position + 0.5 * (mode != "floor"))
    return np.ceil(position - 0.5 * (mode != "ceil"))


def cubic_weights(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _is_kept(size: int, stretch: _Stretch) -> bool:
    return bool(
        stretch.output == size and stretch.grown == stretch.base and stretch.region == (0, 1)
    )


def _axis_taps(node: Node, size: int, stretch: _Stretch) -> Taps | None:
    if _is_kept(size, stretch):
        return None
    position = _coordinates(node, size, stretch)[:, None]
    scale = float(stretch.grown) / stretch.base if stretch.output else 1.0
    mode = _mode(node)
    if mode == "nearest":
        indices, weights = _nearest(node, position, scale), np.ones_like(position)
    else:
        squeeze = min(scale, 1) if node.attrs.get("antialias", 0) else 1
        radius = math.ceil((1 if mode == "linear" else 2) / squeeze)
        indices = np.floor(position) + np.arange(1 - radius, radius + 1)
        distance = np.abs(indices - position) * squeeze
        if mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            weights = cubic_weights(distance, node.attrs.get("cubic_coeff_a", -0.75))
        if node.attrs.get("exclude_outside", 0):
            weights = weights * ((indices >= 0) & (indices < size))
        total = weights.sum(1, keepdims=True)
        weights = weights / np.where(total == 0, 1, total)
    crops = _transform(node) == "tf_crop_and_resize"
    outside = crops & ~((position >= 0) & (position <= size - 1))[:, 0]
    return Taps(np.clip(np.nan_to_num(indices), 0, size - 1).astype(np.int64), weights, outside)


def resize_taps(node: Node, x: Operand, *others: Operand | None) -> list[Taps | None]:
    """For each axis its taps, all in bounds, or None if the axis stays as it is."""
    pairs = zip(x.shape, _stretches(node, x, *others), strict=True)
    return [_axis_taps(node, int(size), stretch) for size, stretch in pairs]


def repeating_taps(node: Node, x: Operand, *others: Operand | None) -> list[Taps | None]:
    """As `resize_taps`, but an axis may have only the first period of a pattern.

    Each further period lies one input element on, and positions past an end mean that end. Such
    a pattern serves every size, so it leaves traced sizes traced.
    """

    def along(size: int, stretch: _Stretch) -> Taps | None:
        if _is_kept(size, stretch):
            return None
        factor = current(stretch.output) // max(current(size), 1)
        # With other factors, rounding would make the periods differ.
        if factor in _REPEATING_FACTORS and _repeats(node, size, stretch, factor):
            # The middle of an axis that is long enough for no tap to reach an end.
            taps = cast(Taps, _axis_taps(node, 9, _Stretch(9 * factor, factor)))
            indices, weights, outside = (part[4 * factor : 5 * factor] for part in taps)
            return Taps(indices - 4, weights, outside)
        output, grown, base = (int(n) if isinstance(n, int) else n for n in stretch[:3])
        return _axis_taps(node, int(size), _Stretch(output, grown, base, stretch.region))

    return list(map(along, static(x.shape), _stretches(node, x, *others)))


def _repeats(node: Node, size: int, stretch: _Stretch, factor: int) -> bool:
    return bool(
        _transform(node) in _REPEATING_TRANSFORMS
        and not node.attrs.get("exclude_outside", 0)
        and stretch.output == size * factor
        and stretch.grown == stretch.base * factor
    )


def _resize(node: Node, x: Array, *others: Array | None) -> Array:
    result = x.astype(np.float64) if blends(node) and x.dtype.kind != "f" else x
    outside = np.zeros((), bool)
    for axis, taps in enumerate(resize_taps(node, *operands(x, *others))):
        if taps is None:
            continue
        along = (len(taps.indices), *(1,) * (x.ndim - axis - 1))
        parts = [result.take(column, axis) for column in taps.indices.T]
        if blends(node):
            columns = taps.weights.T.astype(result.dtype)
            parts = [part * w.reshape(along) for part, w in zip(parts, columns, strict=True)]
        result = sum(parts[1:], parts[0])
        outside = outside | taps.outside.reshape(along)
    if outside.any():
        result = np.where(outside, node.attrs.get("extrapolation_value", 0.0), result)
    if blends(node) and x.dtype.kind in "iu":
        result = np.clip(np.rint(result), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return result


_RESIZE_TYPES = typed(alike=(0,), indices=(3,))


def _resize_cuts(node: Node, x: Operand, *others: Operand | None) -> Iterator[Cut]:
    if _transform(node) in ("tf_half_pixel_for_nn", "tf_crop_and_resize"):
        # These move even the elements of an axis that keeps its size.
        return
    # Each part needs `sizes` of its own, unless they leave the axis out.
    stated = 3 if len(others) > 2 and _given(others[2]) else None
    if stated and node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return
    listed = normal_axes(node.attrs.get("axes") or (), len(x.shape))
    for axis, stretch in enumerate(_stretches(node, x, *others)):
        if axis not in listed and stretch.output == x.shape[axis] and stretch.grown == stretch.base:
            yield Cut((axis,), axis, shape_input=None if listed else stated)


OPERATORS = (
    Operator(
        "Resize",
        _resize_shape,
        _resize,
        _RESIZE_TYPES,
        (1, 2, 3),
        cut=_resize_cuts,
    ),
    Operator("Upsample", _resize_shape, _resize, _RESIZE_TYPES, (1,), cut=_resize_cuts),
)
