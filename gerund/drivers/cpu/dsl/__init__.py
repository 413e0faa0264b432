"""A small typed language over LLVM IR, in which a kernel reads like its loop nest."""

from gerund.drivers.cpu.dsl.code import Code, Variable
from gerund.drivers.cpu.dsl.memory import Lanes, Partial, Pointer, computed_as, lane_count
from gerund.drivers.cpu.dsl.values import Operand, Val, fma, select
from gerund.drivers.cpu.dsl.vectors import concat, reduce, shuffle, transpose

__all__ = [
    "Code", "Lanes", "Operand", "Partial", "Pointer", "Val", "Variable", "computed_as", "concat",
    "fma", "lane_count", "reduce", "select", "shuffle", "transpose",
]  # fmt: skip
