"""Writes one LLVM function as text. Only numbers and our own names ever reach that text."""

import struct
from collections.abc import Sequence

import numpy as np

from gerund.drivers.cpu.machine import Machine
from gerund.graph import DType


def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        element = "i1" if dtype.kind == "b" else f"i{dtype.itemsize * 8}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def overload_name(dtype: DType, lanes: int = 1) -> str:
    """The suffix of an intrinsic for this type, as in `llvm.sqrt.v8f32`."""
    element = f"f{dtype.itemsize * 8}" if dtype.kind == "f" else type_name(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "b":
        return "true" if number else "false"
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    assert number == int(number), f"{number} is no {dtype}"
    half = 1 << (dtype.itemsize * 8 - 1)
    return str((int(number) + half) % (2 * half) - half)


class FunctionText:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._declarations: dict[str, None] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._names = 0

    def fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def assign(self, instruction: str) -> str:
        name = "%" + self.fresh()
        self._body.append(f"{name} = {instruction}")
        return name

    def allocate(self, llvm_type: str, initial: str | None = None) -> str:
        """Stack memory, which gets `initial` once, on entry to the function."""
        name = "%" + self.fresh()
        aligned = ", align 64" if llvm_type.startswith("[") else ""
        self._entry.append(f"{name} = alloca {llvm_type}{aligned}")
        if initial is not None:
            self._entry.append(f"store {llvm_type} {initial}, ptr {name}")
        return name

    def call(self, result: str, callee: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Call a function by name, or through a pointer `%name`, with (type, value) pairs."""
        if not callee.startswith("%"):
            callee = "@" + callee
            self._declarations[
                f"declare {result} {callee}({', '.join(t for t, _ in arguments)})"
            ] = None
        text = f"call {result} {callee}({', '.join(f'{t} {value}' for t, value in arguments)})"
        if result == "void":
            self.do(text)
            return ""
        return self.assign(text)

    def module(self, parameters: str, result: str) -> str:
        """The finished function, named `entry`, in a module of its own."""
        # Without no-builtins, LLVM turns short copy loops into slower library calls.
        attributes = 'nounwind "no-builtins" "min-legal-vector-width"="512"'
        head = f"define {result} @entry({parameters}) {attributes} {{"
        return "\n".join([*self._declarations, head, *self._entry, *self._body, "}"])
