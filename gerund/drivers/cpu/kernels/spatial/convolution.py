"""Conv and ConvTranspose with constant weights: picks the algorithm at load."""

import math

from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.spatial.depthwise import Depthwise
from gerund.drivers.cpu.kernels.spatial.direct import Direct
from gerund.drivers.cpu.kernels.spatial.filters import Filters
from gerund.drivers.cpu.kernels.spatial.long_windows import LongWindows, has_long_windows
from gerund.drivers.cpu.kernels.spatial.narrow import MOST_FILTERS, Narrow
from gerund.drivers.cpu.kernels.spatial.results import Epilogue
from gerund.drivers.cpu.kernels.spatial.sliding import is_modest
from gerund.drivers.cpu.kernels.spatial.winograd_choice import Winograd, choose_tile
from gerund.drivers.cpu.parts.emitter import supports_expression
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF
from gerund.graph import Node
from gerund.lower.fuse.convolution import Convolution
from gerund.lower.layout import lies_channels_last
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"Conv", "ConvTranspose", "BatchNormalization"})

# A transposed convolution takes a pass for each remainder by its strides.
_MOST_PASSES = 1024


class ConvolutionKernel:
    def __init__(self, node: Node, filters: Filters, epilogue: Epilogue, context: Context) -> None:
        self._filters, self._epilogue = filters, epilogue
        common = filters, dtype_of(node), epilogue, context
        planar, lanes = not lies_channels_last(node.input(0)), context.machine.lanes
        self._algorithm: LongWindows | Depthwise | Narrow | Winograd | Direct
        if planar or filters.is_transposed:
            self._algorithm = Direct(*common, planar=planar)
        elif has_long_windows(filters, context):
            self._algorithm = LongWindows(*common)
        elif filters.channels == filters.count == 1:
            self._algorithm = Depthwise(*common)
        elif filters.groups == 1 and filters.count <= MOST_FILTERS and filters.channels >= lanes:
            self._algorithm = Narrow(*common)
        elif tile := choose_tile(filters, node.output.shape or (), context):
            self._algorithm = Winograd(*common, tile)
        else:
            self._algorithm = Direct(*common, planar=False)
        self.name = f"conv {self._algorithm.name}"

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        image, output = inputs[0], outputs[0]
        assert image is not None and output is not None
        window = self._filters.window(image)
        computed = (image[0], self._filters.groups * self._filters.count, *window.output)
        if output != computed or not (is_modest(window) and self._epilogue.fits(inputs, output)):
            return None
        return self._algorithm.launch(image, output, window)


def supports(node: Node) -> bool:
    """Whatever the layouts: fusion asks before they are chosen."""
    form = node.form
    if not isinstance(form, Convolution) or dtype_of(node) not in SINGLE_OR_HALF:
        return False
    filters = Filters(form)
    return (
        filters.is_well_formed
        and not (filters.is_transposed and math.prod(filters.strides) > _MOST_PASSES)
        and supports_expression(form.epilogue)
        and Epilogue.of(node, form.epilogue) is not None
    )


def prepare(node: Node, context: Context) -> ConvolutionKernel | None:
    assert isinstance(node.form, Convolution)
    epilogue = Epilogue.of(node, node.form.epilogue)
    if epilogue is None or not epilogue.is_laid_out(node):
        return None
    return ConvolutionKernel(node, Filters(node.form), epilogue, context)
