"""Host kernels: tasks that run in numpy on a driver's memory."""

from collections.abc import Sequence

import numpy as np

from gerund.drivers.contract import TaskFault
from gerund.drivers.guard import NumpyGuard
from gerund.errors import GerundError
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT64
from gerund.ops import evaluate
from gerund.plan.layouts import to_logical
from gerund.plan.tasks import ARENA, Buffer, NodeTask


def buffer_bytes(buffer: Buffer, arena: Array, slots: Sequence[Array]) -> Array:
    """The buffer's memory as uint8, which is also the type of `arena`."""
    if buffer.data is not None:
        memory = np.ascontiguousarray(buffer.data)
    else:
        memory = arena if buffer.slot == ARENA else slots[buffer.slot]
    return memory.reshape(-1).view(np.uint8)[buffer.offset : buffer.offset + buffer.nbytes]


def buffer_array(buffer: Buffer, arena: Array, slots: Sequence[Array]) -> Array:
    """A view of the buffer's memory with its logical shape."""
    buffer = buffer.settled()
    if buffer.data is not None and buffer.layout is None:
        return buffer.data
    if buffer.slot >= 0 and not slots[buffer.slot].flags.c_contiguous:
        # A key/value cache with spare capacity.
        return slots[buffer.slot]
    elements = buffer_bytes(buffer, arena, slots).view(buffer.dtype)
    return to_logical(elements, buffer.shape, buffer.layout)


def run_host_task(
    task: NodeTask, position: int, arena: Array, slots: Sequence[Array], seed: int, guard: bool
) -> bool:
    """Run the task's node and say whether the guard tripped. Raises `TaskFault`."""
    inputs = [buffer and buffer_array(buffer, arena, slots) for buffer in task.inputs]
    watch = NumpyGuard() if guard else None
    try:
        results = evaluate(task.node, inputs, seed, observer=watch)
    except GerundError as error:
        raise TaskFault(error.code, error.message, position) from error
    for buffer, result in zip(task.outputs, results, strict=True):
        if buffer and result is not None:
            if result.shape != buffer.shape:
                raise AssertionError(
                    f"{task.node} made the shape {result.shape}; its shape rule said {buffer.shape}"
                )
            buffer_array(buffer, arena, slots)[...] = result
    if watch and task.node.body:
        # Rounding a fused result to float16 can overflow after its last step was seen.
        watch.note(task.node.outputs, results)
    return watch is not None and watch.tripped


def summarise(array: Array, bins: int = 0) -> list[float]:
    """A `StatisticsTask` in numpy."""
    x = np.abs(array).astype(FLOAT64) if array.dtype.kind == "c" else array.astype(FLOAT64)
    finite = x[np.isfinite(x)]
    extremes = finite.min(initial=np.inf), finite.max(initial=-np.inf)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = finite.sum(), np.square(finite).sum(), np.isnan(x).sum(), np.isinf(x).sum()
    return [*extremes, *sums, *(count_bins(finite, *extremes, bins) if bins else ())]


def count_bins(finite: Array, low: float, high: float, bins: int) -> list[int]:
    # Halved, since the width of a float64 range may itself overflow.
    width = high / 2 - low / 2
    places = (finite / 2 - low / 2) / width * bins if width > 0 else np.zeros(finite.size)
    counts = np.bincount(places.astype(np.intp).clip(0, bins - 1), minlength=bins)
    return [int(count) for count in counts]
