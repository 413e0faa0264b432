"""Catches a `cpu` kernel that writes out of bounds, while a whole model runs.

Every tensor gets guard bytes on both sides: in the arena, among a launch's inputs and outputs,
and after each thread's scratch memory. Each kernel task gets a first phase that paints the guards
of what it may write and copies all that memory, and a last phase that compares the two. So a
stray write is found wherever it lands, and is blamed on the task that made it.

A key/value cache has no guards: kernels find its header before it, so it cannot be moved.
"""

import ctypes
import dataclasses
import math

import numpy as np

from gerund.drivers.cpu import pages
from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.driver import CpuDriver
from gerund.drivers.cpu.jit import Jit
from gerund.drivers.cpu.kernel import Phase
from gerund.drivers.cpu.pool import Pool
from gerund.drivers.cpu.program import CpuProgram
from gerund.drivers.cpu.scheduler import Shared
from gerund.plan import memory
from gerund.runtime.kv_caches import KvCaches

GUARD = 256
# Repeated, this is a NaN in every float type, so it also shows in a result that depends on memory
# which nobody wrote. It is not all ones, which is what integer kernels often store.
_PAINT = np.array([0xFD, 0xFF], np.uint8)

_WORDS = ctypes.POINTER(ctypes.c_int64)
_TILE_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, _WORDS, _WORDS, *[ctypes.c_int64] * 4)


def _paint(address, size):
    ctypes.memmove(address, _PAINT.tobytes() * (size // 2 + 1), size)


class GuardBytes:
    """Watches the `cpu` models that are loaded while `monkeypatch` lasts, one launch at a time."""

    def __init__(self, monkeypatch):
        # A line for each stray write.
        self.strays = []
        # The class names of the specs whose code has run.
        self.ran = set()
        self._specs = {}
        self._nodes = []
        # With their guards, by what they are for.
        self._regions = {}
        self._copies = []
        self._pool = None
        self._caches = {}
        self._callbacks = [_TILE_FUNCTION(self._before), _TILE_FUNCTION(self._after)]
        aligned = memory.aligned
        monkeypatch.setattr(memory, "aligned", lambda nbytes: aligned(nbytes) + GUARD)
        for owner, name, wrapper in (
            (Jit, "tile_function", self._tile_function),
            (CpuDriver, "prepare", self._prepare),
            (CpuDriver, "reserve", self._reserve),
            (Pool, "reserve_scratch", self._reserve_scratch),
            (KvCaches, "extend", self._extend),
            (CpuProgram, "launch", self._launch),
        ):
            monkeypatch.setattr(owner, name, _wrapped(getattr(owner, name), wrapper))
        self._monkeypatch = monkeypatch

    def _allocate(self, purpose, size):
        whole = np.empty(size + 2 * GUARD + 64, np.uint8)
        start = -pages.address_of(whole) % 64
        self._regions[purpose] = region = whole[start : start + size + 2 * GUARD]
        _paint(pages.address_of(region), region.size)
        return region[GUARD : GUARD + size]

    def _allocating(self, purpose, function, *arguments):
        with self._monkeypatch.context() as patch:
            patch.setattr(pages, "allocate", lambda size: self._allocate(purpose, size))
            function(*arguments)

    def _tile_function(self, tile_function, jit, spec, guard):
        address = tile_function(jit, spec, guard)
        self._specs[address] = type(spec).__name__
        return address

    def _reserve(self, reserve, driver, size):
        self._allocating("the arena", reserve, driver, size)

    def _reserve_scratch(self, reserve, pool, size):
        self._pool = pool
        self._allocating("the threads' scratch memory", reserve, pool, size)

    def _prepare(self, prepare, driver, nodes):
        return {node: _Watched(self, node, k) for node, k in prepare(driver, nodes).items()}

    def _extend(self, extend, *arguments):
        cache = extend(*arguments)
        self._caches[pages.address_of(cache)] = cache
        return cache

    def _launch(self, launch, program, slots, *arguments):
        moved = {}
        for number, slot in enumerate(slots):
            if pages.address_of(slot) not in self._caches:
                room = self._allocate(f"slot {number}", slot.nbytes)
                moved[number] = room.view(slot.dtype).reshape(slot.shape)
                moved[number][...] = slot
        try:
            return launch(program, [moved.get(*pair) for pair in enumerate(slots)], *arguments)
        finally:
            self._caches.clear()
            for number, result in moved.items():
                del self._regions[f"slot {number}"]
                if slots[number].flags.writeable:
                    slots[number][...] = result

    def around(self, node, launch, outputs):
        """The launch between the two phases that watch it. Its sizes may be symbolic."""
        self._nodes.append(node)
        buffers, sizes = [Ref.scratch()], [launch.scratch_bytes]
        for position, (value, shape) in enumerate(zip(node.outputs, outputs, strict=True)):
            if value:
                buffers.append(Ref.output(position))
                sizes.append(math.prod(shape) * value.dtype.itemsize)
        integers = [len(self._nodes) - 1, launch.thread_bytes, len(sizes), len(launch.phases)]
        integers += sizes
        for phase in launch.phases:
            # A product's first argument is the function that sums it, which tells its method.
            is_product = (
                type(phase.function) is int and self._specs[phase.function] == "FinishBlocks"
            )
            integers += phase.integers[0] if is_product else phase.function, phase.tiles
        before, after = (
            Phase(ctypes.cast(callback, ctypes.c_void_p).value, 1, buffers, integers)
            for callback in self._callbacks
        )
        phases = [before, *launch.phases, after]
        return dataclasses.replace(launch, phases=phases, thread_bytes=launch.thread_bytes + GUARD)

    def _writable(self, pointers, integers):
        """The address and size of each piece of memory that the task may write."""
        pieces = [(pointers[i], integers[4 + i]) for i in range(integers[2])]
        shared = self._pool._shared
        first, stride = int(shared[Shared.SCRATCH]), int(shared[Shared.SCRATCH_STRIDE])
        pieces += [(first + i * stride, integers[1]) for i in range(shared[Shared.THREADS])]
        return [(address, size) for address, size in pieces if size and address not in self._caches]

    def _before(self, pointers, integers, *_):
        for address, size in self._writable(pointers, integers):
            _paint(address - GUARD, size + 2 * GUARD)
        self._copies = [(purpose, now, now.copy()) for purpose, now in self._regions.items()]
        return 0

    def _after(self, pointers, integers, *_):
        pieces = self._writable(pointers, integers)
        for purpose, now, then in self._copies:
            changed, base = now != then, pages.address_of(now)
            for address, size in pieces:
                changed[max(address - base, 0) : max(address - base + size, 0)] = False
            if changed.any():
                first = int(changed.argmax()) - GUARD
                self.strays.append(f"{self._nodes[integers[0]]} wrote to byte {first} of {purpose}")
        first = 4 + integers[2]
        for at in range(first, first + 2 * integers[3], 2):
            if integers[at + 1]:
                self.ran.add(self._specs[integers[at]])
        return 0


def _wrapped(method, wrapper):
    return lambda *arguments: wrapper(method, *arguments)


class _Watched:
    def __init__(self, guard, node, kernel):
        self.name = kernel.name
        self._guard, self._node, self._kernel = guard, node, kernel

    def bind(self, inputs, outputs, known):
        launch = self._kernel.bind(inputs, outputs, known)
        return launch and self._guard.around(self._node, launch, outputs)
