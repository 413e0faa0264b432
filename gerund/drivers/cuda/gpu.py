"""The CUDA driver API, with every status checked. Handles are opaque and addresses are ints."""

import contextlib
import ctypes
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

from gerund.drivers.contract import DeviceLost
from gerund.errors import Code, GerundError

Handle: TypeAlias = Any

# After these, cuda.h says, the process has to be started again.
STICKY = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT", "CONTAINED", "CONTEXT_IS_DESTROYED", "ECC_UNCORRECTABLE", "EXTERNAL_DEVICE",
        "HARDWARE_STACK_ERROR", "ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE",
        "INVALID_PC", "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "MISALIGNED_ADDRESS",
        "MPS_CLIENT_TERMINATED", "NVLINK_UNCORRECTABLE", "TENSOR_MEMORY_LEAK",
    )
)  # fmt: skip


def missing_extra(what: str) -> GerundError:
    return GerundError(
        Code.UNSUPPORTED,
        f"the cuda device needs {what}, which is not installed: pip install 'gerund[cuda]'",
    )


def import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise missing_extra(f"the Python package {name}") from error


class Gpu:
    """One device's primary context. Methods need it to be `current`."""

    def __init__(self, ordinal: int) -> None:
        self._api = api = import_extra("cuda.bindings.driver")
        try:
            (status,) = api.cuInit(0)
        except RuntimeError as error:
            raise _no_gpu("the NVIDIA driver (libcuda.so.1) is not installed") from error
        if status != api.CUresult.CUDA_SUCCESS:
            raise _no_gpu(f"cuInit gave {status.name}")
        if ordinal >= (count := self._call("cuDeviceGetCount")):
            raise _no_gpu(f"cuda:{ordinal} is not among the {count} that are visible")
        device = self._call("cuDeviceGet", ordinal)
        major, minor = (
            self._call("cuDeviceGetAttribute", attribute, device)
            for attribute in (
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.architecture: int = 10 * major + minor
        self.cuda_major: int = self._call("cuDriverGetVersion") // 1000
        # Never released: cuBLASLt and cuDNN keep state in it for as long as they are loaded.
        self._context = self._call("cuDevicePrimaryCtxRetain", device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Any thread may run a model, and keeps the context that it had."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size, what=f"allocating {size:,} bytes on the GPU"))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def allocate_pinned(self, size: int) -> int:
        return int(self._call("cuMemHostAlloc", size, 0, what=f"pinning {size:,} bytes"))

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def upload(self, target: int, source: int, size: int, stream: Handle) -> None:
        self._call("cuMemcpyHtoDAsync", target, source, size, stream)

    def download(self, target: int, source: int, size: int, stream: Handle) -> None:
        self._call("cuMemcpyDtoHAsync", target, source, size, stream)

    def copy(self, target: int, source: int, size: int, stream: Handle) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, size, stream)

    def clear(self, target: int, size: int, stream: Handle) -> None:
        self._call("cuMemsetD8Async", target, 0, size, stream)

    def create_stream(self) -> Handle:
        return self._call("cuStreamCreate", self._api.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def destroy_stream(self, stream: Handle) -> None:
        self._call("cuStreamDestroy", stream)

    def synchronise(self, stream: Handle) -> None:
        self._call("cuStreamSynchronize", stream, what="running on the GPU")

    def create_event(self, *, timed: bool) -> Handle:
        flags = self._api.CUevent_flags
        return self._call(
            "cuEventCreate", flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        )

    def destroy_event(self, event: Handle) -> None:
        self._call("cuEventDestroy", event)

    def record(self, event: Handle, stream: Handle) -> None:
        self._call("cuEventRecord", event, stream)

    def wait(self, stream: Handle, event: Handle) -> None:
        self._call("cuStreamWaitEvent", stream, event, 0)

    def seconds_between(self, start: Handle, end: Handle) -> float:
        return float(self._call("cuEventElapsedTime", start, end)) / 1000

    def load_module(self, cubin: bytes) -> Handle:
        return self._call("cuModuleLoadData", cubin)

    def unload_module(self, module: Handle) -> None:
        self._call("cuModuleUnload", module)

    def find_function(self, module: Handle, name: str) -> Handle:
        return self._call("cuModuleGetFunction", module, name.encode())

    def launch(
        self, function: Handle, blocks: int, threads: int, argument: bytes, stream: Handle
    ) -> None:
        """Launch a kernel whose one parameter is a struct. CUDA copies it during the call."""
        parameters = (ctypes.c_char_p * 1)(argument)
        where = ctypes.addressof(parameters)
        self._call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, where, 0)

    def capture(self, stream: Handle, enqueue: Callable[[], None]) -> Handle:
        """An executable graph of what `enqueue` puts on the stream and on those it forks."""
        # Relaxed, so that a library may allocate, and so may the threads of other models.
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("cuStreamBeginCapture", stream, mode)
        try:
            enqueue()
        except BaseException:
            # Ending a broken capture fails too, but is what frees its streams.
            with contextlib.suppress(GerundError):
                self._call("cuGraphDestroy", self._call("cuStreamEndCapture", stream))
            raise
        graph = self._call("cuStreamEndCapture", stream)
        try:
            return self._call("cuGraphInstantiate", graph, 0)
        finally:
            self._call("cuGraphDestroy", graph)

    def replay(self, graph: Handle, stream: Handle) -> None:
        self._call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: Handle) -> None:
        self._call("cuGraphExecDestroy", graph)

    def _call(self, name: str, *arguments: object, what: str = "") -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if not status:
            return results[0] if results else None
        message = f"{what or name} failed with {status.name}"
        if status.name in STICKY:
            raise DeviceLost(message)
        is_full = status.name == "CUDA_ERROR_OUT_OF_MEMORY"
        raise GerundError(Code.RESOURCE_EXHAUSTED if is_full else Code.INTERNAL, message)


def _no_gpu(reason: str) -> GerundError:
    return GerundError(Code.UNSUPPORTED, f"the cuda device needs an NVIDIA GPU, but {reason}")
