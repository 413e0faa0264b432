"""What a driver and its programs share: the context, streams, code and memory."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from gerund.drivers.contract import DeviceLost, DriverOptions
from gerund.drivers.cuda.cublaslt import CublasLt
from gerund.drivers.cuda.cudnn import Cudnn
from gerund.drivers.cuda.gpu import Gpu, Handle
from gerund.drivers.cuda.nvrtc import Nvrtc
from gerund.errors import Code, GerundError
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32

STREAMS = 4


class Region:
    """Memory that only grows. Growing moves it and loses its contents."""

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], None]) -> None:
        self._allocate, self._free = allocate, free
        self.address = self.size = 0
        # Counts allocations, since a new one may get the address of the old.
        self.generation = 0

    def require(self, size: int) -> None:
        if size > self.size:
            self.close()
            # Up to an eighth more, so that a decoder does not move it at every step.
            size += -size % (1 << max(size.bit_length() - 4, 8))
            self.address = self._allocate(size)
            self.size, self.generation = size, self.generation + 1

    def close(self) -> None:
        address, self.address, self.size = self.address, 0, 0
        if address:
            self._free(address)


class CudaResources:
    """Apart from `close`, its methods are for use inside `entered`."""

    def __init__(self, ordinal: int, options: DriverOptions) -> None:
        self.guard, self.tf32 = options.guard, options.tf32
        self.gpu = gpu = Gpu(ordinal)
        # Held during a launch, so that nothing is freed under it.
        self.lock = threading.RLock()
        self.closed = False
        self._cleanup = contextlib.ExitStack()
        self.arena = Region(gpu.allocate, gpu.free)
        self.arena_bytes = 0
        # The arrays that a launch binds, on the device and on their way there or back.
        self.mirror = Region(gpu.allocate, gpu.free)
        self.staging = Region(gpu.allocate_pinned, gpu.free_pinned)
        self.graphs: dict[object, Handle] = {}
        self._functions: dict[str, Handle] = {}
        self._events: dict[tuple[int, bool], Handle] = {}
        # By the array's id, which keeping the array keeps valid.
        self._constants: dict[int, tuple[Array, int]] = {}
        self._holders: Counter[int] = Counter()
        try:
            self._nvrtc = Nvrtc(gpu.architecture)
            if gpu.cuda_major < self._nvrtc.version[0]:
                raise GerundError(
                    Code.UNSUPPORTED,
                    f"the NVIDIA driver is for CUDA {gpu.cuda_major}, and the installed libraries "
                    f"need one for CUDA {self._nvrtc.version[0]}",
                )
            with self.entered():
                *self.streams, self.copy_stream = (self._stream() for _ in range(STREAMS + 1))
        except BaseException:
            self.close()
            raise

    def uses_tensor_cores(self, dtype: DType | None) -> bool:
        return self.tf32 or dtype != FLOAT32

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with self.lock:
            if self.closed:
                raise GerundError(Code.UNAVAILABLE, "the model has been unloaded")
            with self.gpu.current():
                yield

    def close(self) -> None:
        # A lost context answers every call with its fault, and holds nothing that we could free.
        with self.lock, contextlib.suppress(DeviceLost):
            if self.closed:
                return
            self.closed = True
            with self.gpu.current(), self._cleanup:
                for graph in self.graphs.values():
                    self.gpu.destroy_graph(graph)
                for _, address in self._constants.values():
                    self.gpu.free(address)
                self._constants.clear()
                for region in (self.arena, self.mirror, self.staging):
                    region.close()

    @cached_property
    def cublaslt(self) -> CublasLt:
        return self._cleanup.enter_context(contextlib.closing(CublasLt()))

    @cached_property
    def cudnn(self) -> Cudnn:
        return self._cleanup.enter_context(contextlib.closing(Cudnn()))

    def function(self, source: str) -> Handle:
        """The kernel `run` of this CUDA C."""
        if source not in self._functions:
            module = self.gpu.load_module(self._nvrtc.cubin(source))
            self._cleanup.callback(self.gpu.unload_module, module)
            self._functions[source] = self.gpu.find_function(module, "run")
        return self._functions[source]

    def event(self, number: int, *, timed: bool = False) -> Handle:
        if (number, timed) not in self._events:
            event = self._events[number, timed] = self.gpu.create_event(timed=timed)
            self._cleanup.callback(self.gpu.destroy_event, event)
        return self._events[number, timed]

    def keep(self, array: Array) -> int:
        """The address of a dense copy that lasts until `close`."""
        address = self._place(array)
        self._cleanup.callback(self.gpu.free, address)
        return address

    def hold(self, array: Array) -> int:
        """The address of a dense copy, which is shared until every holder has dropped it."""
        if id(array) not in self._constants:
            self._constants[id(array)] = array, self._place(array)
        self._holders[id(array)] += 1
        return self._constants[id(array)][1]

    def drop(self, array: Array) -> None:
        self._holders[id(array)] -= 1
        if not self._holders[id(array)]:
            del self._holders[id(array)]
            self.gpu.free(self._constants.pop(id(array))[1])

    def write(self, address: int, dense: Array) -> None:
        self._transfer(self.gpu.upload, address, dense.ctypes.data, dense.nbytes)

    def read(self, address: int, dense: Array) -> None:
        self._transfer(self.gpu.download, dense.ctypes.data, address, dense.nbytes)

    def _transfer(self, move: Callable[..., None], target: int, source: int, size: int) -> None:
        if size:
            move(target, source, size, self.streams[0])
            self.gpu.synchronise(self.streams[0])

    def _place(self, array: Array) -> int:
        address = self.gpu.allocate(max(array.nbytes, 1))
        self.write(address, np.ascontiguousarray(array))
        return address

    def _stream(self) -> Handle:
        stream = self.gpu.create_stream()
        self._cleanup.callback(self.gpu.destroy_stream, stream)
        return stream
