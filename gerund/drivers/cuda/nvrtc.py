"""Compiles CUDA C to cubins, which unlike PTX load on a driver older than the compiler."""

import hashlib
from importlib.resources import files
from typing import Any

from gerund.cache import DiskCache, cache_directory
from gerund.drivers.cuda.gpu import import_extra, missing_extra
from gerund.errors import Code, GerundError


class Nvrtc:
    """Needs no GPU. Each source gets `prelude.cuh` in front."""

    def __init__(self, architecture: int) -> None:
        self._api = import_extra("cuda.bindings.nvrtc")
        try:
            self.version: tuple[int, ...] = tuple(self._call("nvrtcVersion"))
        except RuntimeError as error:
            raise missing_extra("the library NVRTC") from error
        if architecture not in self._call("nvrtcGetSupportedArchs")[0]:
            raise GerundError(
                Code.UNSUPPORTED,
                f"NVRTC {self.version[0]} cannot compile for this GPU, which is sm_{architecture}",
            )
        self._options = [
            f"--gpu-architecture=sm_{architecture}".encode(),
            b"--std=c++17",
            # A fused multiply-add would round otherwise than the two operators do.
            b"--fmad=false",
            # NVRTC 13.0 takes a generic lambda for host code.
            b"--device-as-default-execution-space",
        ]
        self._prelude = files(__package__).joinpath("prelude.cuh").read_text()
        self._cache = DiskCache(cache_directory("kernels"))

    def cubin(self, source: str) -> bytes:
        text = (self._prelude + source).encode()
        key = hashlib.sha256(repr((self.version, self._options)).encode() + text).hexdigest()
        if (cached := self._cache.get(key)) is not None:
            return bytes(cached)
        cubin = self._compile(text)
        self._cache.put(key, cubin)
        return cubin

    def _compile(self, text: bytes) -> bytes:
        (program,) = self._call("nvrtcCreateProgram", text, b"kernel.cu", 0, [], [])
        try:
            (status,) = self._api.nvrtcCompileProgram(program, len(self._options), self._options)
            if status:
                log = self._read("ProgramLog", program).decode(errors="replace").strip("\0\n")
                raise GerundError(Code.INTERNAL, f"NVRTC failed with {status.name}: {log}")
            return self._read("CUBIN", program)
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _read(self, what: str, program: object) -> bytes:
        (size,) = self._call(f"nvrtcGet{what}Size", program)
        contents = bytearray(size)
        self._call(f"nvrtcGet{what}", program, contents)
        return bytes(contents)

    def _call(self, name: str, *arguments: object) -> list[Any]:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise GerundError(Code.INTERNAL, f"{name} failed with {status.name}")
        return list(results)
