"""The loop over time, and the phase that sets up its states.

A chain is one direction of a block of samples. Chains are independent, and each has a team of
one or more tiles, which share its hidden units.
"""

from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory
from gerund.drivers.cpu.dsl import Pointer, Val, select
from gerund.drivers.cpu.kernels.matmul.microkernel import panel_width
from gerund.drivers.cpu.kernels.recurrent.cells import NUMBERS, Cell, Units
from gerund.drivers.cpu.kernels.recurrent.products import multiply
from gerund.drivers.cpu.kernels.recurrent.teams import shared_turns
from gerund.drivers.cpu.kernels.spatial.product import Rows
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32, INT64

# The vectors of one sample in one direction. The hidden state alternates between the first two.
_MEMORY, _RESET_HIDDEN, STATE_VECTORS = 2, 3, 4
# Room for an LSTM's peepholes.
EXTRA_VECTORS = 3


class Strides(Arguments):
    """Elements between neighbours along each axis of a tensor."""

    time: Integer
    direction: Integer
    sample: Integer


class StateArguments(Arguments):
    # [direction, sample, `STATE_VECTORS`, padded]
    vectors: Memory
    # Each sample's steps.
    lengths: Memory
    # What the teams share.
    words: Memory
    steps: Integer
    directions: Integer
    batch: Integer
    # The hidden units, and as many as fill whole panels.
    size: Integer
    padded: Integer
    # Those of the initial and the final states.
    strides: Strides


class StartArguments(Arguments):
    state: StateArguments
    # Each is null if it is omitted.
    lengths: Memory
    hidden: Memory
    cell: Memory
    word_count: Integer


def _vectors(a: StateArguments, direction: Val, sample: Val) -> Rows:
    start = (direction * a.batch + sample) * STATE_VECTORS * a.padded
    return Rows(a.vectors.of(FLOAT32) + start, a.padded)


def _place(strides: Strides, direction: Val, sample: Val) -> Val:
    return direction * strides.direction + sample * strides.sample


@dataclass(frozen=True)
class StartStates:
    dtype: DType
    lengths: DType

    def emit(self, k: TileCode, a: StartArguments) -> None:
        state, given = a.state, a.lengths.of(self.lengths)
        for i in k.range(a.word_count):
            state.words.of(INT64)[i] = 0
        for sample in k.range(state.batch):
            length = k.variable(state.steps)
            with k.when(given.address != 0):
                length.value = given[sample].to(INT64)
            with k.when((length.value < 0) | (length.value > state.steps), likely=False):
                k.fault(length.value)
            state.lengths.of(INT64)[sample] = length.value
            for direction in k.range(state.directions):
                vectors = _vectors(state, direction, sample)
                for i in k.range(0, STATE_VECTORS * state.padded, k.lanes):
                    vectors.start.store(i, k.zeros())
                for number, memory in ((0, a.hidden), (_MEMORY, a.cell)):
                    with k.when(memory.of(self.dtype).address != 0):
                        initial = memory.of(self.dtype) + _place(state.strides, direction, sample)
                        for i, lanes in k.vectors(0, state.size):
                            k.store_noted(vectors.at(number), i, initial.load(i, lanes))


class StepArguments(Arguments):
    state: StateArguments
    # From `MultiplyInputs`, with strides in floats.
    inputs: Memory
    input_strides: Strides
    # For each direction: panels, a bias for each column, `EXTRA_VECTORS`, and `NUMBERS`.
    weights: Memory
    bias: Memory
    extras: Memory
    numbers: Memory
    # Each is null if it is omitted.
    history: Memory
    hidden: Memory
    cell: Memory
    history_strides: Strides
    # Directions from this one on run backwards.
    first_backward: Integer
    block_rows: Integer
    members: Integer
    team_words: Integer


@dataclass(frozen=True)
class RunSteps:
    cell: Cell
    dtype: DType

    def emit(self, k: TileCode, a: StepArguments) -> None:
        chain, member = divmod(k.tile, a.members)
        steps, stages = _Chain(k, a, self, chain), len(self.cell.stages)
        words = a.state.words.of(INT64) + chain * a.team_words
        for turn, part in shared_turns(k, words, member, a.members, a.state.steps * stages):
            steps.take(*divmod(turn, stages), part)


class _Chain:
    def __init__(self, k: TileCode, a: StepArguments, spec: RunSteps, chain: Val) -> None:
        self._k, self._a, self._cell, self._dtype = k, a, spec.cell, spec.dtype
        block, self._direction = divmod(chain, a.state.directions)
        self._first = block * a.block_rows
        self._rows = a.block_rows.at_most(a.state.batch - self._first)
        self._columns = sum(spec.cell.stages) * a.state.padded
        self._lengths = a.state.lengths.of(INT64)
        longest = k.variable(0)
        for sample in k.range(self._first, self._first + self._rows):
            longest.value = longest.value.at_least(self._lengths[sample])
        self._longest = longest.value

    def take(self, step: Val, stage: Val, part: Val) -> None:
        """One stage of one step, for one part of the units."""
        k, a, state, stages = self._k, self._a, self._a.state, self._cell.stages
        width = panel_width(k.machine)
        low, high = (state.padded // width * p // a.members * width for p in (part, part + 1))
        gates = select(stage == 0, k.index(stages[0]), stages[-1])
        column = stage * stages[0] * state.padded + low * gates
        sums = Rows(k.thread_scratch(FLOAT32), (high - low) * gates)
        with k.when(step < self._longest):
            first = _vectors(state, self._direction, self._first)
            left = first.at(select(stage == 0, step & 1, _RESET_HIDDEN))
            multiply(
                k,
                Rows(left, STATE_VECTORS * state.padded),
                self._rows,
                a.weights.of(FLOAT32) + (self._direction * self._columns + column) * state.size,
                (high - low) * gates // width,
                state.size,
                sums,
                step,
            )
        for row in k.range(self._rows):
            sample = self._first + row
            length, vectors = self._lengths[sample], _vectors(state, self._direction, sample)
            is_running = step < length
            time = select(
                is_running & (self._direction >= a.first_backward), length - 1 - step, step
            )
            place = _place(a.input_strides, self._direction, sample) + time * a.input_strides.time
            inputs = a.inputs.of(FLOAT32) + (place + column)
            for number in range(len(stages)):
                with k.when(is_running & (stage == number)):
                    for unit in k.range(low, high, k.lanes):
                        ahead = (unit - low) * stages[number]
                        products = inputs + ahead, sums.at(row) + ahead
                        units = self._units(vectors, step, unit, column + ahead, number, *products)
                        self._cell.emit(number, units)
            with k.when(stage == len(stages) - 1):
                self._write(vectors, sample, step, time, low, high.at_most(state.size))

    def _units(
        self,
        vectors: Rows,
        step: Val,
        unit: Val,
        column: Val,
        stage: int,
        inputs: Pointer,
        recalled: Pointer,
    ) -> Units:
        a, lanes = self._a, self._k.lanes
        gates = range(0, self._cell.stages[stage] * lanes, lanes)
        bias = a.bias.of(FLOAT32) + (self._direction * self._columns + column)
        extras = a.extras.of(FLOAT32) + (self._direction * EXTRA_VECTORS * a.state.padded + unit)
        return Units(
            inputs=[inputs.load(gate, lanes) + bias.load(gate, lanes) for gate in gates],
            recalled=[recalled.load(gate, lanes) for gate in gates],
            hidden=vectors.at(step & 1).load(unit, lanes),
            following=vectors.at(~step & 1) + unit,
            memory=vectors.at(_MEMORY) + unit,
            reset_hidden=vectors.at(_RESET_HIDDEN) + unit,
            extra=lambda number: extras.load(number * a.state.padded, lanes),
            numbers=a.numbers.of(FLOAT32) + self._direction * NUMBERS,
        )

    def _write(self, vectors: Rows, sample: Val, step: Val, time: Val, low: Val, high: Val) -> None:
        """A step's output, which is zero past the sample's length, and at the end its states."""
        k, a, length = self._k, self._a, self._lengths[sample]
        history, strides = a.history.of(self._dtype), a.history_strides
        with k.when(history.address != 0):
            target = history + (_place(strides, self._direction, sample) + time * strides.time)
            for i, lanes in k.vectors(low, high):
                hidden = vectors.at(~step & 1).load(i, k.lanes)
                k.store_noted(target, i, select(step < length, hidden, 0), lanes)
        for memory, source in ((a.hidden, vectors.at(length & 1)), (a.cell, vectors.at(_MEMORY))):
            with k.when((step == a.state.steps - 1) & (memory.of(self._dtype).address != 0)):
                target = memory.of(self._dtype) + _place(a.state.strides, self._direction, sample)
                for i, lanes in k.vectors(low, high):
                    k.store_noted(target, i, source.load(i, k.lanes), lanes)
