"""Calls into cuBLASLt and cuDNN, of which Gerund needs too little to depend on their bindings."""

import ctypes
import weakref
from collections.abc import Mapping
from typing import ClassVar

from gerund.drivers.cuda.gpu import import_extra, missing_extra
from gerund.errors import Code, GerundError

WORKSPACE_ALIGNMENT = 256

# A prototype has a letter for each parameter.
C_TYPES: Mapping[str, type] = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int,
    "l": ctypes.c_int64,
    "u": ctypes.c_uint64,
}


class Unfit(GerundError):
    """The device has no way to run a node at these sizes, so its host kernel takes over."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.UNSUPPORTED, message)


class Library:
    """A loaded library and its handle. Its functions are named without their prefix."""

    prefix: ClassVar[str]
    prototypes: ClassVar[Mapping[str, str]]
    # The function that names a status.
    status_text: ClassVar[str]
    out_of_memory: ClassVar[frozenset[int]]
    unsupported: ClassVar[range]

    def __init__(self) -> None:
        pathfinder = import_extra("cuda.pathfinder")
        try:
            library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(self.prefix).abs_path)
        except pathfinder.DynamicLibNotFoundError as error:
            raise missing_extra(f"the library {self.prefix}") from error
        self._functions = {name: library[self.prefix + name] for name in self.prototypes}
        for name, letters in self.prototypes.items():
            self._functions[name].argtypes = [C_TYPES[letter] for letter in letters]
        self._functions[self.status_text].restype = ctypes.c_char_p
        self.handle = ctypes.c_void_p()
        self.call("Create", ctypes.byref(self.handle))

    def close(self) -> None:
        self.call("Destroy", self.handle)

    def call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            text = self._functions[self.status_text](status).decode()
            message = f"{self.prefix}{name} failed with {text}"
            if status in self.unsupported:
                raise Unfit(message)
            is_full = status in self.out_of_memory
            raise GerundError(Code.RESOURCE_EXHAUSTED if is_full else Code.INTERNAL, message)

    def descriptor(self, owner: object, create: str, *arguments: object) -> ctypes.c_void_p:
        """Lives as long as `owner`. It is host memory, so it may outlive the handle."""
        made = ctypes.c_void_p()
        self.call(create, ctypes.byref(made), *arguments)
        weakref.finalize(owner, self.call, create.replace("Create", "Destroy"), made)
        return made


def aligned_workspace(address: int) -> int:
    return address + -address % WORKSPACE_ALIGNMENT
