"""Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex ones."""

from typing import Any

import numpy as np

from gerund.graph import Array, Dim, Node, Shape, format_shape
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.ops.core.operator import Operand, Operator
from gerund.ops.core.rules import (
    below,
    differ,
    expect_rank,
    expect_shape,
    normal_axis,
    operands,
    replaced,
    single,
    typed,
    unknown_shape,
)


def _expect_signal(x: Operand) -> None:
    expect_rank(x.shape, 2, "the signal", or_more=True)
    if differ(x.shape[-1], 1) and differ(x.shape[-1], 2):
        raise ValueError(f"the signal {format_shape(x.shape)} needs a last axis of 1 or 2")


def _positive(size: Dim, what: str) -> Dim:
    if below(size, 1):
        raise ValueError(f"{what} is {size}, not positive")
    return size


def _as_complex(x: Array) -> Any:
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _as_pairs(spectrum: Array) -> Array:
    return np.stack([spectrum.real, spectrum.imag], -1)


def dft_extent(
    node: Node, x: Operand, length: Operand | None, axis: Operand | None
) -> tuple[int, Dim]:
    """The axis of the transform, and the length of the signal in time."""
    given = (
        int(single(axis, "axis")) if axis else node.attrs.get("axis", 1 if node.opset < 20 else -2)
    )
    along = normal_axis(given, len(x.shape))
    if along == len(x.shape) - 1:
        raise ValueError(f"axis {along} holds the real and imaginary parts, not the signal")
    size = x.shape[along]
    if node.attrs.get("inverse", 0) and node.attrs.get("onesided", 0):
        size = 2 * (size - 1)
    return along, _positive(single(length, "dft_length") if length else size, "the length")


def _dft_shape(
    node: Node, x: Operand, length: Operand | None = None, axis: Operand | None = None
) -> Shape:
    _expect_signal(x)
    onesided, inverse = node.attrs.get("onesided", 0), node.attrs.get("inverse", 0)
    parts = 1 if onesided and inverse else 2
    if axis and axis.value is None:
        return (*unknown_shape(len(x.shape) - 1), parts)
    along, size = dft_extent(node, x, length, axis)
    return (
        *replaced(x.shape[:-1], along, size // 2 + 1 if onesided and not inverse else size),
        parts,
    )


def _dft(node: Node, x: Array, length: Array | None = None, axis: Array | None = None) -> Array:
    along, size = map(int, dft_extent(node, *operands(x, length, axis)))
    onesided, signal = node.attrs.get("onesided", 0), _as_complex(x)
    if node.attrs.get("inverse", 0):
        if onesided:
            return np.fft.irfft(signal, size, along)[..., None]
        return _as_pairs(np.fft.ifft(signal, size, along))
    spectrum = np.fft.fft(signal, size, along)
    return _as_pairs(spectrum.take(np.arange(size // 2 + 1), along) if onesided else spectrum)


def frame_length(x: Operand, window: Operand | None, length: Operand | None) -> Dim:
    if window:
        expect_rank(window.shape, 1, "the window")
    size = single(length, "frame_length") if length else window.shape[0] if window else x.shape[1]
    expect_shape(window, (size,), "the window")
    return _positive(size, "the frame length")


def _stft_shape(
    node: Node,
    x: Operand,
    step: Operand,
    window: Operand | None = None,
    length: Operand | None = None,
) -> Shape:
    # PyTorch exports a real signal without its last axis.
    if len(x.shape) != 2:
        expect_rank(x.shape, 3, "the signal")
        _expect_signal(x)
    size = frame_length(x, window, length)
    if below(x.shape[1] - size, 0):
        raise ValueError(f"a frame of {size} is longer than the signal of {x.shape[1]}")
    frames = (x.shape[1] - size) // _positive(single(step, "frame_step"), "frame_step") + 1
    return x.shape[0], frames, size // 2 + 1 if node.attrs.get("onesided", 1) else size, 2


def _stft(
    node: Node, x: Array, step: Array, window: Array | None = None, length: Array | None = None
) -> Array:
    size = int(frame_length(*operands(x, window, length)))
    signal = _as_complex(np.atleast_3d(x))
    frames = np.lib.stride_tricks.sliding_window_view(signal, size, 1)[:, :: step.item()]
    spectrum = np.fft.fft(frames if window is None else frames * window)
    return _as_pairs(spectrum[..., : size // 2 + 1] if node.attrs.get("onesided", 1) else spectrum)


OPERATORS = (
    Operator("DFT", _dft_shape, _dft, typed(FLOAT_TYPES, indices=(1, 2)), (1, 2)),
    Operator("STFT", _stft_shape, _stft, typed(FLOAT_TYPES, indices=(1, 3)), (1, 3)),
)
