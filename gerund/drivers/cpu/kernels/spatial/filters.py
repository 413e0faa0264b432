"""A convolution's static facts, and its weights with the normalisation folded in."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels.spatial.product import pack_overlapping
from gerund.drivers.cpu.kernels.spatial.sliding import is_modest
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT32, FLOAT64
from gerund.lower.fuse.convolution import Convolution
from gerund.plan.tasks import Sizes


class Filters:
    """`channels` and `count` are the inputs and the outputs of one group."""

    def __init__(self, form: Convolution) -> None:
        self._form, self.window = form, form.window
        attrs, (first, second, *kernel) = form.node.attrs, form.weights.shape
        self.is_transposed = form.node.op_type == "ConvTranspose"
        self.kernel: Sizes = tuple(kernel)
        self.rank = len(kernel)
        self.taps = math.prod(kernel)
        self.groups: int = attrs.get("group", 1)
        self.strides: Sizes = tuple(attrs.get("strides") or (1,) * self.rank)
        self.dilations: Sizes = tuple(attrs.get("dilations") or (1,) * self.rank)
        per_group = first // max(self.groups, 1)
        self.channels, self.count = (
            (per_group, second) if self.is_transposed else (second, per_group)
        )

    @property
    def is_well_formed(self) -> bool:
        form, outputs = self._form, (self.groups * self.count,)
        return (
            min(self.rank, self.groups, self.channels, self.count, *self.kernel) > 0
            and form.weights.shape[0] % self.groups == 0
            and len(self.strides) == len(self.dilations) == self.rank
            and min(*self.strides, *self.dilations) > 0
            and is_modest((self.strides, self.dilations))
            and (form.bias is None or form.bias.shape == outputs)
            and (form.normalization is None or form.normalization.factor.shape == outputs)
        )

    def pack(self, context: Context, how: Hashable, arrange: Callable[[Array], Array]) -> Array:
        """Keep what `arrange` makes of the float32 weights [group, tap, channel, filter]."""
        form = self._form
        sources = [form.weights, *(form.normalization or ())]
        key = (how, self.groups, self.is_transposed)
        return context.pack(key, sources, lambda: arrange(self._folded()))

    def pack_bias(self, context: Context, width: int) -> Array:
        """[group, filter], with the filters in panels."""
        form = self._form

        def arrange() -> Array:
            bias = np.zeros(self.groups * self.count)
            if form.bias is not None:
                bias += form.bias.astype(FLOAT64)
            if form.normalization:
                mean, factor, shift = form.normalization
                bias = (bias - mean) * factor + shift
            return pack_overlapping(bias.astype(FLOAT32).reshape(self.groups, 1, -1), width)

        sources = [*(() if form.bias is None else (form.bias,)), *(form.normalization or ())]
        with np.errstate(all="ignore"):
            return context.pack(("bias", self.groups, self.count, width), sources, arrange)

    def _folded(self) -> Array:
        weights = self._form.weights.astype(FLOAT32, copy=False)
        if self.is_transposed:
            weights = weights.reshape(self.groups, self.channels, self.count, -1).swapaxes(1, 2)
        else:
            weights = weights.reshape(self.groups, self.count, self.channels, -1)
        if self._form.normalization:
            factor = self._form.normalization.factor.reshape(self.groups, self.count, 1, 1)
            with np.errstate(all="ignore"):
                weights = weights * factor.astype(FLOAT32)
        return weights.transpose(0, 3, 2, 1)
