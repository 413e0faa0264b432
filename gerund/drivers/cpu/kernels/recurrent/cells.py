"""What a step of each operator does with its products, for one vector of hidden units."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gerund.drivers.cpu.dsl import Pointer, Val, fma
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.parts.emitter import OPERATIONS
from gerund.graph import Node
from gerund.ops.recurrent import GATES, activations

# A direction's numbers are the clip, and then room for two parameters of each activation.
NUMBERS = 7


class Units(NamedTuple):
    """One vector of one sample's hidden units, in one stage of a step."""

    # For each gate of the stage: the input's product with the bias, and the state's product.
    inputs: Sequence[Val]
    recalled: Sequence[Val]
    hidden: Val
    # Where the new hidden state goes.
    following: Pointer
    # An LSTM's cell, or a GRU's update gate on its way to the second stage.
    memory: Pointer
    # What a GRU's second stage multiplies.
    reset_hidden: Pointer
    # Loads a peephole by its number, or the bias that a GRU adds before it resets.
    extra: Callable[[int], Val]
    numbers: Pointer


@dataclass(frozen=True)
class Cell:
    op_type: str
    # Each one's name, and the names of its parameters.
    activations: tuple[tuple[str, tuple[str, ...]], ...]
    clips: bool
    has_peepholes: bool
    input_forget: bool
    linear_before_reset: bool

    @staticmethod
    def of(node: Node) -> Cell | None:
        """None if the two directions have different functions."""
        first, *others = {
            tuple((name, tuple(parameters)) for name, parameters in direction)
            for direction in activations(node)
        }
        cell = Cell(
            node.op_type,
            first,
            clips="clip" in node.attrs,
            has_peepholes=node.optional_input(7) is not None,
            input_forget=bool(node.attrs.get("input_forget")),
            linear_before_reset=bool(node.attrs.get("linear_before_reset")),
        )
        return None if others else cell

    @property
    def stages(self) -> tuple[int, ...]:
        """The number of gates in each product of a step. A stage needs all of the one before."""
        resets_first = self.op_type == "GRU" and not self.linear_before_reset
        return (2, 1) if resets_first else (GATES[self.op_type],)

    def emit(self, stage: int, u: Units) -> None:
        sums = [a + b for a, b in zip(u.inputs, u.recalled, strict=True)]
        if self.op_type == "RNN":
            u.following.store(0, self._gate(u, 0, sums[0]))
        elif self.op_type == "LSTM":
            self._lstm(u, *sums)
        elif self.linear_before_reset:
            update, reset = (self._gate(u, 0, x) for x in sums[:2])
            self._blend(u, update, fma(reset, u.recalled[2] + u.extra(0), u.inputs[2]))
        elif stage == 0:
            update, reset = (self._gate(u, 0, x) for x in sums)
            u.memory.store(0, update)
            u.reset_hidden.store(0, reset * u.hidden)
        else:
            self._blend(u, u.memory.load(0, u.hidden.lanes), sums[0])

    def _blend(self, u: Units, update: Val, candidate: Val) -> None:
        u.following.store(0, fma(1 - update, self._gate(u, 1, candidate), update * u.hidden))

    def _lstm(self, u: Units, admit: Val, emit: Val, forget: Val, candidate: Val) -> None:
        def gate(index: int, x: Val, cell: Val) -> Val:
            return self._gate(u, 0, fma(u.extra(index), cell, x) if self.has_peepholes else x)

        cell = u.memory.load(0, u.hidden.lanes)
        admit = gate(0, admit, cell)
        forget = 1 - admit if self.input_forget else gate(2, forget, cell)
        cell = fma(forget, cell, admit * self._gate(u, 1, candidate))
        u.memory.store(0, cell)
        u.following.store(0, gate(1, emit, cell) * self._activate(u, 2, cell))

    def _gate(self, u: Units, index: int, x: Val) -> Val:
        if self.clips:
            x = x.at_least(-u.numbers[0]).at_most(u.numbers[0])
        return self._activate(u, index, x)

    def _activate(self, u: Units, index: int, x: Val) -> Val:
        name, keys = self.activations[index]
        parameters = [u.numbers[1 + 2 * index + i] for i in range(len(keys))]
        if name == "Affine":
            return fma(x, *parameters)
        if name == "ScaledTanh":
            return maths.tanh(x * parameters[1]) * parameters[0]
        return OPERATIONS[name](x, **dict(zip(keys, parameters, strict=True)))
