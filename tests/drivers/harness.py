"""Runs single nodes natively, with every tensor between pages that trap when touched."""

import ctypes
import dataclasses
import math
import mmap

import numpy as np

from gerund.drivers.contract import DriverOptions
from gerund.drivers.cpu.driver import CpuDriver
from gerund.drivers.cpu.machine import Machine
from gerund.ops import evaluate
from gerund.plan.layouts import to_logical
from gerund.plan.tasks import Buffer, KernelTask

WIDTHS = (4, 8, 16)


def machine_with(lanes):
    """This CPU, fitted as for NEON (4), AVX2 (8) or AVX-512 (16); None leaves it as it is."""
    host = Machine.host()
    if lanes is None:
        return host
    registers, l1, l2 = {4: (32, 64, 1024), 8: (16, 32, 512), 16: (32, 48, 1280)}[lanes]
    caches = {"l1_bytes": l1 << 10, "l2_bytes": l2 << 10}
    return dataclasses.replace(host, lanes=lanes, registers=registers, **caches)


def fenced(size, at_end):
    """Bytes of 0xFF, which read as NaN, that end or start at a page without access."""
    page = mmap.PAGESIZE
    inner = size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 0xFF
    for offset in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + inner - size if at_end else page
    return memory[start : start + size]


def run_node(node, arrays, *, lanes=None, threads=2, guard=True, shapes=None):
    """The outputs in logical shape, and whether the guard tripped.

    `arrays` go by input position; constants may be None. Output `shapes` come from numpy's run
    of the node unless given.
    """
    arrays = [
        value.constant if value and array is None else array
        for value, array in zip(node.inputs, arrays, strict=True)
    ]
    if shapes is None:
        shapes = [None if result is None else result.shape for result in evaluate(node, arrays)]
    driver = CpuDriver(DriverOptions(threads, guard), machine_with(lanes))
    try:
        kernel = driver.prepare([node]).get(node)
        assert kernel is not None, f"{node} has no native kernel"
        launch = kernel.bind([None if a is None else a.shape for a in arrays], shapes, arrays)
        assert launch is not None, f"{node} fell back to the host"
        first, second = (_run(driver, node, kernel, launch, arrays, shapes, end) for end in (0, 1))
    finally:
        driver.close()
    for a, b in zip(first[0], second[0], strict=True):
        assert a is None or a.tobytes() == b.tobytes(), "two runs differ"
    return second


def _run(driver, node, kernel, launch, arrays, shapes, at_end):
    slots = []

    def place(name, dtype, shape, layout):
        slots.append(fenced(math.prod(shape) * dtype.itemsize, at_end).view(dtype))
        return Buffer(name, dtype, tuple(shape), layout, len(slots) - 1)

    def logical(buffer):
        return to_logical(slots[buffer.slot], buffer.shape, buffer.layout)

    inputs = tuple(
        v and place(v.name, v.dtype, a.shape, v.layout)
        for v, a in zip(node.inputs, arrays, strict=True)
    )
    outputs = tuple(
        v and place(v.name, v.dtype, shape, v.layout)
        for v, shape in zip(node.outputs, shapes, strict=True)
    )
    for buffer, array in zip(inputs, arrays, strict=True):
        if buffer:
            logical(buffer)[...] = array
    size = launch.scratch_bytes + -launch.scratch_bytes % 64
    scratch = place("scratch", np.dtype(np.uint8), (size,), None) if size else None
    task = KernelTask(node.name, 0, node, inputs, outputs, kernel, launch, scratch)
    tripped = driver.distribute([task]).launch(slots, 0)
    return [buffer and logical(buffer).copy() for buffer in outputs], bool(tripped)
