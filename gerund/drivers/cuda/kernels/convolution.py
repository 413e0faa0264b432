"""Conv and ConvTranspose: cuDNN, then one pass for the bias, normalisation, epilogue and guard."""

import math
from collections.abc import Sequence

import numpy as np

from gerund.drivers.cuda.cudnn import Correlation, Geometry
from gerund.drivers.cuda.emitter import supports_expression
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    SINGLE_OR_HALF,
    Command,
    CudaKernel,
    CudaLaunch,
    Known,
    Ref,
    Scratch,
    check_sizes,
    clearing,
)
from gerund.drivers.cuda.kernels.elementwise import Map, View, copier, operand_views
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Array, Node
from gerund.graph.dtypes import FLOAT32, FLOAT64
from gerund.lower.fuse.convolution import Convolution
from gerund.lower.layout import channels_last
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.windows import Window, reach
from gerund.plan.layouts import strides_of
from gerund.plan.tasks import Sizes


class ConvolutionKernel(CudaKernel):
    name = "conv"

    @staticmethod
    def supports(node: Node) -> bool:
        form = node.form
        return (
            isinstance(form, Convolution)
            and dtype_of(node) == form.weights.dtype in SINGLE_OR_HALF
            and form.weights.ndim in (3, 4, 5)
            and form.weights.size > 0
            and supports_expression(form.epilogue)
            and len({vector.shape for vector in _per_channel(form)}) <= 1
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        assert isinstance(node.form, Convolution)
        self._form = form = node.form
        self._library, dtype = resources.cudnn, dtype_of(node)
        self._transposed = form.node.op_type == "ConvTranspose"
        self._is_channels_last, rank = resources.uses_tensor_cores(dtype), form.weights.ndim
        self._layout = channels_last(rank) if self._is_channels_last else tuple(range(rank))
        self._weights = Ref("fixed", offset=resources.keep(form.weights.transpose(self._layout)))
        self._vectors = [Ref("fixed", offset=resources.keep(vector)) for vector in _affine(form)]
        result = ("{0}", "{0} + {1}", "fmaf({0}, {2}, {1})")[len(self._vectors)]
        self._finish = Map(
            resources, form.epilogue, [dtype, *[FLOAT32] * len(self._vectors)], result
        )
        self._copier = copier(resources, dtype)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        form, dtype, image, shape = self._form, dtype_of(self.node), inputs[0], outputs[0]
        window, groups = form.window(image), form.node.attrs.get("group", 1)
        filters = form.weights.shape[1] * groups if self._transposed else form.weights.shape[0]
        if 0 in image or shape != (image[0], filters, *window.output):
            raise Unfit("the image is empty, or the epilogue makes the result larger")
        check_sizes(*((number,) for numbers in window for number in numbers))
        scratch, commands, padding = Scratch(), list[Command](), window.begin
        source = View(Ref("input"), strides_of(image, self.node.input(0).layout))
        is_even = _pads_evenly(window, *((shape, image) if self._transposed else (image, shape)))
        if not is_even and self._transposed:
            raise Unfit("cuDNN crops both ends of an axis alike")
        if not is_even or source.strides != strides_of(image, self._layout):
            start = (0,) * len(padding) if is_even else padding
            padding = padding if is_even else (0,) * len(padding)
            staged = image if is_even else _padded(image, window)
            source = self._stage(source, image, staged, start, scratch, commands)
            image = staged

        target, dense = strides_of(shape, self.node.output.layout), strides_of(shape, self._layout)
        in_place = target == dense and form.epilogue.dtype == dtype
        raw = OUTPUT if in_place else scratch.take(math.prod(shape) * dtype.itemsize)
        geometry = Geometry(
            image, form.weights.shape, shape, padding, window.strides, window.dilations, groups
        )
        with self.resources.entered():
            correlation = Correlation(
                self._library,
                _with_height(geometry) if len(image) == 3 else geometry,
                dtype,
                channels_last=self._is_channels_last,
                transposed=self._transposed,
                tf32=self.resources.tf32,
            )
        workspace = scratch.take(correlation.workspace_bytes)
        commands.append(Command(correlation.enqueue, (workspace, source.ref, self._weights, raw)))
        by_channel = [int(axis == 1) for axis in range(len(shape))]
        views = [
            *(View(OUTPUT, target), View(raw, dense)),
            *(View(vector, by_channel) for vector in self._vectors),
            *operand_views(self.node, form.epilogue, inputs, shape),
        ]
        return CudaLaunch([*commands, self._finish.command(shape, views)], scratch.size)

    def _stage(
        self,
        source: View,
        image: Sizes,
        staged: Sizes,
        start: Sizes,
        scratch: Scratch,
        commands: list[Command],
    ) -> View:
        """Add commands that copy the image, in cuDNN's layout, to `start` in a frame of zeros."""
        check_sizes(staged)
        itemsize = dtype_of(self.node).itemsize
        size = math.prod(staged) * itemsize
        frame = View(scratch.take(size), strides_of(staged, self._layout))

        if staged != image:
            commands.append(clearing(self.resources, frame.ref, size))
        corner = sum(i * step for i, step in zip(start, frame.strides[2:], strict=True))
        inside = frame.ref._replace(offset=frame.ref.offset + corner * itemsize)
        commands.append(self._copier.command(image, [View(inside, frame.strides), source]))
        return frame


def _per_channel(form: Convolution) -> list[Array]:
    return [*(() if form.bias is None else (form.bias,)), *(form.normalization or ())]


def _affine(form: Convolution) -> list[Array]:
    """What each channel has added to it, if anything, and then what it is first multiplied by."""
    if form.normalization is None:
        return [bias.astype(FLOAT32) for bias in _per_channel(form)]
    mean, factor, shift = form.normalization
    bias = 0 if form.bias is None else form.bias.astype(FLOAT64)
    with np.errstate(all="ignore"):
        return [((bias - mean) * factor + shift).astype(FLOAT32), factor.astype(FLOAT32)]


def _pads_evenly(window: Window, large: Sizes, small: Sizes) -> bool:
    """Whether the padding at the beginning, put at both ends, gives the right number of windows."""
    extents = reach(window, [1] * len(window.kernel))
    return all(
        begin >= 0 and (size + 2 * begin - extent) // stride + 1 == count
        for size, count, begin, extent, stride in zip(
            large[2:], small[2:], window.begin, extents, window.strides, strict=True
        )
    )


def _padded(image: Sizes, window: Window) -> Sizes:
    return (*image[:2], *map(sum, zip(image[2:], window.begin, window.end, strict=True)))


def _with_height(line: Geometry) -> Geometry:
    """cuDNN has no convolutions in one dimension."""
    image, weights, result = ((*shape[:2], 1, shape[2]) for shape in line[:3])
    padding, strides, dilations = (0, *line.padding), (1, *line.strides), (1, *line.dilations)
    return Geometry(image, weights, result, padding, strides, dilations, line.groups)
