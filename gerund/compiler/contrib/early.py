"""Operators that ONNX Runtime keeps for old files: ONNX has since dropped or standardised them."""

from types import MappingProxyType

import numpy as np

from gerund.compiler.contrib.body import Body, Expansion, integers
from gerund.graph.dtypes import INT64

_SAMPLING_MODES = MappingProxyType({b"bilinear": b"linear", b"bicubic": b"cubic"})


def _affine(body: Body, x: str) -> str:
    scaled = body.times(x, body.attrs.get("alpha", 1.0), x)
    return body.op("Add", scaled, body.number(body.attrs.get("beta", 0), x))


def _scale(body: Body, x: str) -> str:
    return body.times(x, body.attrs.get("scale", 1.0), x)


def _scale_image(body: Body, x: str) -> str:
    shifts = np.array(body.required("bias"), body.dtype(x))
    return body.op("Add", _scale(body, x), shifts.reshape(-1, 1, 1))


def _stretched(activation: str) -> Expansion:
    def expand(body: Body, x: str) -> str:
        inner = body.op(activation, body.times(x, body.required("beta"), x))
        return body.times(inner, body.required("alpha"), x)

    return expand


def _crop(body: Body, x: str) -> str:
    left, top, right, bottom = body.required("border")
    if size := body.attrs.get("scale"):
        ends = top + size[0], left + size[1]
    else:
        ends = -bottom or np.iinfo(INT64).max, -right or np.iinfo(INT64).max
    return body.op("Slice", x, integers(top, left), integers(*ends), integers(2, 3))


def _slice(body: Body, x: str, starts: str, ends: str, axes: str = "") -> str:
    return body.op("Slice", x, starts, ends, axes)


def _expand_dims(body: Body, x: str, axis: str) -> str:
    return body.op("Unsqueeze", x, body.reshaped(body.cast(axis, INT64), 1))


def _gather_nd(body: Body, x: str, indices: str) -> str:
    return body.op("GatherND", x, body.cast(indices, INT64))


def _grid_sample(body: Body, x: str, grid: str) -> str:
    mode = body.attrs.get("mode", b"bilinear")
    settings = body.only("align_corners", "padding_mode")
    return body.op("GridSample", x, grid, mode=_SAMPLING_MODES.get(mode, mode), **settings)


def _range(body: Body, start: str, limit: str, delta: str = "") -> str:
    step = body.reshaped(delta) if delta else body.number(1, start)
    return body.op("Range", body.reshaped(start), body.reshaped(limit), step)


def _trilu(body: Body, x: str, diagonal: str = "") -> str:
    return body.op("Trilu", x, diagonal, **body.only("upper"))


STANDARD_DOMAIN: tuple[tuple[str, Expansion], ...] = (
    ("Affine", _affine),
    ("Crop", _crop),
    ("DynamicSlice", _slice),
    ("ImageScaler", _scale_image),
    ("ParametricSoftplus", _stretched("Softplus")),
    ("Scale", _scale),
    ("ScaledTanh", _stretched("Tanh")),
)
EXPANSIONS: tuple[tuple[str, Expansion], ...] = (
    ("ExpandDims", _expand_dims),
    ("GatherND", _gather_nd),
    ("GridSample", _grid_sample),
    ("Range", _range),
    ("Trilu", _trilu),
)
