"""The family of quantised convolutions, products and pools: picks the algorithm at load."""

import math

from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.quantized.depthwise import MOST_TAPS, Depthwise
from gerund.drivers.cpu.kernels.quantized.direct import Direct
from gerund.drivers.cpu.kernels.quantized.filters import Filters
from gerund.drivers.cpu.kernels.quantized.pools import Pool
from gerund.drivers.cpu.kernels.quantized.winograd import Winograd, suits_winograd
from gerund.drivers.cpu.kernels.spatial.sliding import is_modest
from gerund.drivers.cpu.parts.row_operands import is_row_major
from gerund.graph import Node
from gerund.lower.integer_forms import IntegerLayer, IntegerPool
from gerund.lower.layout import lies_channels_last
from gerund.ops.core.windows import Window, conv_window
from gerund.ops.quantization import BYTES

OP_TYPES = frozenset({"Conv", "Gemm", "MatMul", "MaxPool", "AveragePool", "GlobalAveragePool"})


class Layer:
    def __init__(self, node: Node, filters: Filters, context: Context) -> None:
        self._filters = filters
        self._algorithm: Depthwise | Winograd | Direct
        if _is_depthwise(filters):
            self._algorithm = Depthwise(filters, context)
        elif suits_winograd(filters, node.output.shape or (), context):
            self._algorithm = Winograd(filters, context)
        else:
            self._algorithm = Direct(filters, context)
        self.name = f"integer {'product' if filters.is_product else 'conv'} {self._algorithm.name}"

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        filters, image, output = self._filters, inputs[0], outputs[0]
        assert image is not None
        if filters.is_product:
            computed, rows = (*image[:-1], filters.total), math.prod(image[:-1])
            image, window = (1, image[-1], rows), Window((1,), (1,), (1,), (0,), (0,), (rows,))
        else:
            window = conv_window(filters.form.node, image, filters.form.weights.shape)
            computed = (image[0], filters.total, *window.output)
        # Sizes that were symbols at load may turn out to make the residual broadcast.
        if output != computed or (filters.form.residual and inputs[1] != output):
            return None
        return self._algorithm.launch(image, window) if is_modest(window) else None


def _is_depthwise(filters: Filters) -> bool:
    is_alone = filters.channels == filters.count == 1 and not filters.is_product
    return is_alone and filters.depth <= MOST_TAPS


def supports(node: Node) -> bool:
    """Whatever the layouts: fusion asks before they are chosen."""
    form = node.form
    if isinstance(form, IntegerPool):
        shape = node.input(0).shape or ()
        return len(shape) > 2 and isinstance(shape[1], int) and shape[1] > 0
    if not isinstance(form, IntegerLayer):
        return False
    filters = Filters(form)
    if form.residual and (
        _is_depthwise(filters) or form.residual.operand.dtype != form.source.dtype
    ):
        return False
    return filters.is_well_formed and bool(node.input(0).rank)


def prepare(node: Node, context: Context) -> Layer | Pool | None:
    form, shape = node.form, node.input(0).shape or ()
    tensors = (value for value in node.inputs if value and value.dtype in BYTES)
    is_channels_last = all(map(lies_channels_last, (*tensors, node.output)))
    if isinstance(form, IntegerPool):
        return Pool(form, int(shape[1]), len(shape) - 2, context) if is_channels_last else None
    assert isinstance(form, IntegerLayer)
    filters = Filters(form)
    is_laid_out = is_row_major(node) if filters.is_product else is_channels_last
    return Layer(node, filters, context) if is_laid_out else None
