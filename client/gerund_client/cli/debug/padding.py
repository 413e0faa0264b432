"""Finds the elements of a tensor that belong to padded positions."""

import math
from collections.abc import Mapping

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Value
from gerund_client.cli.text import shape_text


class Padding:
    """The zeros of an input of [batch, length], such as an attention mask."""

    def __init__(self, name: str, inputs: Mapping[str, Array], declared: Value | None) -> None:
        if name not in inputs:
            known = ", ".join(map(repr, inputs)) or "none"
            message = f"the mask {name!r} is not among the request's inputs: {known}"
            raise GerundError(Code.INVALID_ARGUMENT, message)
        if inputs[name].ndim != 2:
            shape = shape_text(inputs[name].shape)
            message = f"the mask {name!r} must be of [batch, length], not {shape}"
            raise GerundError(Code.INVALID_ARGUMENT, message)
        self._real: Array = inputs[name].astype(bool)
        self._is_length_free = bool(
            declared and declared.shape and not isinstance(declared.shape[-1], int)
        )

    def kept(self, shape: tuple[int, ...], value: Value | None) -> Array | None:
        """What broadcasts to the shape and is false at padding. None if it has no positions."""
        batch, length = self._real.shape
        dims = value.shape if value and value.rank == len(shape) else None
        # A size that is fixed in the model, such as that of a head, may equal the length by chance.
        free = [
            axis
            for axis in range(len(shape))
            if not (self._is_length_free and dims and isinstance(dims[axis], int))
        ]
        axes = [axis for axis in free if axis and shape[axis] == length]
        # Attention may have its heads in the batch's axis.
        if axes and batch and shape[0] % batch == 0:
            rows = self._real.repeat(shape[0] // batch, 0)
            others = (set(range(1, len(shape))) - {axis} for axis in axes)
            return np.asarray(math.prod(np.expand_dims(rows, tuple(o)) for o in others), bool)
        if len(shape) > 1 and 0 in free and shape[0] == batch * length:
            return self._real.reshape(-1, *[1] * (len(shape) - 1))
        return None
