"""A quantised layer's static facts and its weights. A product counts as a 1×1 convolution."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels.spatial.sliding import is_modest
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT32
from gerund.lower.integer_forms import IntegerLayer
from gerund.plan.tasks import Sizes

# So many products of two centred bytes fit into int32, with a bias of up to `_LARGEST_BIAS`.
_DEEPEST = 32000
_LARGEST_BIAS = 1 << 24


class Filters:
    """`channels` and `count` are the inputs and the outputs of one group."""

    def __init__(self, form: IntegerLayer) -> None:
        self.form = form
        attrs, shape = form.node.attrs, form.weights.shape
        self.is_product = form.node.op_type != "Conv"
        self.groups: int = attrs.get("group", 1)
        self.total = shape[form.filter_axis]
        self.channels, self.count = shape[1 - form.filter_axis], self.total // max(self.groups, 1)
        self.kernel: Sizes = shape[2:]
        self.depth = self.channels * math.prod(self.kernel)
        self.strides: Sizes = tuple(attrs.get("strides") or (1,) * len(self.kernel))
        self.dilations: Sizes = tuple(attrs.get("dilations") or (1,) * len(self.kernel))

    @property
    def is_well_formed(self) -> bool:
        return (
            self.groups * self.count == self.total
            and self.depth <= _DEEPEST
            and len(self.strides) == len(self.dilations) == len(self.kernel) <= 2
            and is_modest((self.strides, self.dilations))
        )

    @property
    def fit_int8(self) -> bool:
        """Whether the weights do so without their zero points. This may read them all."""
        if self.form.weights.dtype == np.int8 and not self.form.zeros.any():
            return True
        weights = self.centred()
        return bool(weights.min() >= -128 and weights.max() <= 127)

    def centred(self, filters: slice = slice(None)) -> Array:
        """The weights less their zero points, as int16 [filter, tap and channel]."""
        form = self.form
        by_filter = np.moveaxis(form.weights, (form.filter_axis, 1 - form.filter_axis), (0, -1))
        weights = by_filter[filters].astype(np.int16, order="C").reshape(-1, self.depth)
        if form.zeros.any():
            weights -= np.broadcast_to(form.zeros.ravel(), self.total)[filters, None]
        return weights

    def pack(self, context: Context, how: Hashable, make: Callable[[], Array]) -> Array:
        form = self.form
        grids = form.source, form.result
        sources = form.weights, form.zeros, form.scales, form.bias
        return context.pack((how, self.groups, form.filter_axis, grids), sources, make)

    def pack_scaling(self, context: Context) -> Array:
        """float32 [2, filter]: a result is its sum times the first row, plus the second."""
        return self.pack(context, "scaling", lambda: self._scaling()[1])

    def pack_padding(self, context: Context) -> Array:
        """A pixel outside the image."""
        source, channels = self.form.source, self.groups * self.channels
        return self.pack(context, "padding", lambda: np.full(channels, source.zero, source.dtype))

    def bias(self, zero: int, weight_sums: Array) -> Array:
        """What to add to sums of products with inputs that still hold this zero point."""
        return np.asarray(self._scaling()[0] - zero * weight_sums.astype(np.int64)).astype(INT32)

    def _scaling(self) -> tuple[Array, Array]:
        """The bias in whole units of the sums, and the scaling, which has any rest of it."""
        form = self.form
        scale = np.float32(form.result.scale if form.result else 1)
        units = np.broadcast_to(np.float32(form.source.scale) * form.scales.ravel(), self.total)
        bias = np.broadcast_to(form.bias.ravel(), self.total).astype(FLOAT64)
        whole = np.rint(np.divide(bias, units, out=np.zeros(self.total), where=units != 0))
        whole = whole.clip(-_LARGEST_BIAS, _LARGEST_BIAS)
        rest = bias - whole * units
        # A bias that the model holds as integers has only been rounded to float32 since.
        rest[np.abs(rest) <= np.abs(bias) * 2.0**-22] = 0
        return whole.astype(np.int64), np.stack([units / scale, rest / scale]).astype(FLOAT32)
