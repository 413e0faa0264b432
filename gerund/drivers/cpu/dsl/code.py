"""Control flow, variables and constants of the function being written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from gerund.drivers.cpu.dsl.memory import Lanes, Partial, Pointer
from gerund.drivers.cpu.dsl.text import FunctionText, literal, type_name
from gerund.drivers.cpu.dsl.values import Operand, Val, constant
from gerund.drivers.cpu.machine import Machine
from gerund.graph.dtypes import INT32, INT64


class Variable:
    """A mutable scalar or vector, kept in a register: `total.value += x`."""

    def __init__(self, zero: Val) -> None:
        self._zero = zero
        self._slot = zero.text.allocate(zero.type, zero.name)

    @property
    def value(self) -> Val:
        return self._zero.derive(f"load {self._zero.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Operand) -> None:
        new = new.splat(self._zero.lanes) if isinstance(new, Val) else self._zero.like(new)
        assert new.dtype == self._zero.dtype, f"assigning {new.dtype} to {self._zero.dtype}"
        new.text.do(f"store {new.typed}, ptr {self._slot}")


class Code:
    """Writes the LLVM IR of one function.

    Python runs the body of a generated loop or branch once, to write it down. So never `break` or
    `return` out of one, and carry values out of it in a `Variable`.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.lanes = machine.lanes
        self.text = FunctionText(machine)
        self._last_condition: Val | None = None

    def constant(self, number: float, dtype: DTypeLike = INT64, lanes: int = 1) -> Val:
        return constant(self.text, number, np.dtype(dtype), lanes)

    def zeros(self, lanes: int = 0, dtype: DTypeLike = np.float32) -> Val:
        """A vector of the machine's width unless said."""
        return self.constant(0, dtype, lanes or self.lanes)

    def vector(self, numbers: Sequence[float], dtype: DTypeLike = INT32) -> Val:
        element = np.dtype(dtype)
        if len(numbers) == 1:
            return self.constant(numbers[0], element)
        items = ", ".join(f"{type_name(element)} {literal(n, element)}" for n in numbers)
        return Val(self.text, f"<{items}>", element, len(numbers))

    def index(self, number: int | Val) -> Val:
        return number if isinstance(number, Val) else self.constant(number)

    def first(self, count: int | Val, lanes: int = 0) -> Partial:
        """The first `count` lanes: none if it is negative, and all if it is larger."""
        lanes = lanes or self.lanes
        bound = self.index(count).at_least(0).at_most(lanes).to(INT32)
        return Partial(self.vector(range(lanes)) < bound)

    def variable(self, initial: int | Val) -> Variable:
        """A plain int makes an int64."""
        initial = self.index(initial)
        variable = Variable(initial.like(0))
        variable.value = initial
        return variable

    def stack(self, dtype: DTypeLike, count: int) -> Pointer:
        """A small uninitialised array, aligned to a cache line."""
        size = count * np.dtype(dtype).itemsize
        return Pointer(self.text, self.text.allocate(f"[{size} x i8]"), dtype)

    def call(self, name: str, dtype: DTypeLike, lanes: int, *arguments: Val) -> Val:
        """A target's intrinsic, such as "llvm.x86.avx2.pmadd.wd", or a C library function."""
        result = np.dtype(dtype)
        typed = [(argument.type, argument.name) for argument in arguments]
        return Val(self.text, self.text.call(type_name(result, lanes), name, typed), result, lanes)

    def pause(self) -> None:
        """Rest briefly, in a loop that waits for another thread."""
        if self.machine.is_x86:
            self.text.call("void", "llvm.x86.sse2.pause", [])
        else:
            # Most arm64 cores ignore `yield`; a full instruction barrier does pause them.
            self.text.call("void", "llvm.aarch64.isb", [("i32", "15")])

    @contextmanager
    def when(self, condition: Val, *, likely: bool | None = None) -> Iterator[None]:
        if likely is not None:
            condition = condition.apply("expect", likely)
        body, after = self.text.fresh(), self.text.fresh()
        self.text.do(f"br {condition.typed}, label %{body}, label %{after}\n{body}:")
        yield
        self.text.do(f"br label %{after}\n{after}:")
        self._last_condition = condition

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` that has just ended."""
        assert self._last_condition is not None
        with self.when(~self._last_condition):
            yield

    @contextmanager
    def loop(self, condition: Callable[[], Val]) -> Iterator[None]:
        """A while loop."""
        head, body, after = self.text.fresh(), self.text.fresh(), self.text.fresh()
        self.text.do(f"br label %{head}\n{head}:")
        self.text.do(f"br {condition().typed}, label %{body}, label %{after}\n{body}:")
        yield
        self.text.do(f"br label %{head}\n{after}:")

    def range(
        self, start: int | Val, stop: int | Val | None = None, step: int | Val = 1
    ) -> Iterator[Val]:
        """A run-time loop upwards: `for i in k.range(n)`. LLVM never unrolls or vectorises it."""
        first, end = (0, start) if stop is None else (start, stop)
        counter = self.variable(first)
        with self.loop(lambda: counter.value < end):
            i = counter.value
            yield i
            counter.value = i.derive(f"add nsw {i.typed}, {self.index(step).name}")

    def vectors(
        self, start: int | Val, stop: int | Val, lanes: int = 0, unroll: int = 1
    ) -> Iterator[tuple[Val, Lanes]]:
        """Cover a range with whole vectors and then a partial one; the body is written for each.

        for i, lanes in k.vectors(0, n):
            y.store(i, x.load(i, lanes) * 2, lanes)
        """
        lanes = lanes or self.lanes
        at, end = self.index(start), self.index(stop)
        for copies in dict.fromkeys((unroll, 1)):
            step = copies * lanes
            whole = at + ((end - at).at_least(0).to(np.uint64) // step).to(INT64) * step
            for i in self.range(at, whole, step):
                for copy in range(copies):
                    yield i + copy * lanes, lanes
            at = whole
        if lanes > 1:
            with self.when(at < end):
                yield at, self.first(end - at, lanes)
