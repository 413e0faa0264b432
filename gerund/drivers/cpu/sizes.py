"""The native interpreter of size programs.

It takes a few nanoseconds for an instruction. Compiling each program would be quicker still, but
would stall the request that needs a new one for far longer than all later ones could save.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence

from gerund.drivers.cpu.dsl import Code, Pointer, select
from gerund.drivers.cpu.jit import Jit
from gerund.drivers.cpu.machine import Machine
from gerund.graph.dtypes import FLOAT64, INT32, INT64
from gerund.graph.traced import LIMIT, Op, SizeProgram


class SizeInterpreter:
    def __init__(self, jit: Jit) -> None:
        def load(write: Callable[[Machine], str]) -> Callable[[int, int, int], int]:
            address = jit.function(f"{__name__} {write.__name__}", lambda: write(jit.machine))
            # It keeps the GIL, which costs less than handing it over for so short a time.
            return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(address)

        self._interpret, self._deliver = load(write_interpreter), load(write_delivery)

    def run(self, program: SizeProgram, inputs: Sequence[int]) -> bool:
        values = program.values[:]
        values[: len(inputs)] = array("q", inputs)
        if not self._interpret(*program.code.buffer_info(), values.buffer_info()[0]):
            return False
        program.values = values
        return True

    def deliver(self, program: SizeProgram, routes: "array[int]") -> None:
        """`routes` are pairs: a position among the values, and the address of an int64 for it."""
        self._deliver(*routes.buffer_info(), program.values.buffer_info()[0])


def write_delivery(machine: Machine) -> str:
    k = Code(machine)
    routes, values = Pointer(k.text, "%routes", INT64), Pointer(k.text, "%values", INT64)
    for i in k.range(0, Pointer(k.text, "%count", INT64).address, 2):
        Pointer.at(routes[i + 1], INT64)[0] = values[routes[i]]
    k.text.do("ret i64 0")
    return k.text.module("ptr %routes, ptr %count, ptr %values", "i64")


def write_interpreter(machine: Machine) -> str:
    """Returns 1, or 0 if a guard fails, a divisor is 0 or a result is too large to trust."""
    k = Code(machine)
    code, values = Pointer(k.text, "%code", INT32), Pointer(k.text, "%values", INT64)
    count = Pointer(k.text, "%count", INT64).address
    # Every cheap result is computed and one is kept: a branch on the operation would mispredict.
    results, estimates = k.stack(INT64, len(Op)), k.stack(FLOAT64, len(Op))
    for op in Op:
        results[op] = estimates[op] = 0
    at, fits = k.variable(0), k.variable(1)
    with k.loop(lambda: (at.value < count) & (fits.value != 0)):
        kind, target, left, right = (code[at.value + field].to(INT64) for field in range(4))
        at.value += 4
        a, b = values[left], values[right]
        x, y = a.to(FLOAT64), b.to(FLOAT64)
        results[Op.ADD], estimates[Op.ADD] = a + b, x + y
        results[Op.SUBTRACT], estimates[Op.SUBTRACT] = a - b, x - y
        results[Op.MULTIPLY], estimates[Op.MULTIPLY] = a * b, x * y
        results[Op.LEAST], results[Op.MOST] = a.at_most(b), a.at_least(b)
        results[Op.AND], results[Op.OR], results[Op.GUARD] = a & b, a | b, a
        truths = {Op.LESS: a < b, Op.AT_MOST: a <= b, Op.EQUAL: a == b, Op.UNEQUAL: a != b}
        for op, truth in truths.items():
            results[op] = truth.to(INT64)
        fails = (abs(estimates[kind]) >= LIMIT) | ((kind == int(Op.GUARD)) & (a != b))
        fits.value = (~fails).to(INT64)
        with k.when((kind == int(Op.DIVIDE)) | (kind == int(Op.REMAINDER))):
            traps = (b == 0) | ((b == -1) & (a == -(2**63)))
            fits.value = (~traps).to(INT64)
            quotient, rest = divmod(a, select(traps, 1, b))
            # The machine rounds towards zero.
            is_high = (rest != 0) & ((rest ^ b) < 0)
            results[Op.DIVIDE] = quotient - is_high.to(INT64)
            results[Op.REMAINDER] = select(is_high, rest + b, rest)
        values[target] = results[kind]
    k.text.do(f"ret {fits.value.typed}")
    return k.text.module("ptr %code, ptr %count, ptr %values", "i64")
