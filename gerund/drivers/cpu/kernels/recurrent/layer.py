"""RNN, GRU and LSTM with constant weights: their three phases, and how threads share them."""

from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Phase, Shapes, thread_areas
from gerund.drivers.cpu.kernels.matmul.microkernel import TILE_ROWS, panel_width
from gerund.drivers.cpu.kernels.recurrent.cells import Cell
from gerund.drivers.cpu.kernels.recurrent.products import InputArguments, MultiplyInputs
from gerund.drivers.cpu.kernels.recurrent.steps import (
    STATE_VECTORS,
    RunSteps,
    StartArguments,
    StartStates,
    StateArguments,
    StepArguments,
    Strides,
)
from gerund.drivers.cpu.kernels.recurrent.teams import team_words
from gerund.drivers.cpu.kernels.recurrent.weights import CONSTANT_INPUTS, Weights
from gerund.drivers.cpu.kernels.spatial.product import Shares, ceil_div
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF, is_row_major
from gerund.graph import Node
from gerund.graph.dtypes import INT32
from gerund.graph.traced import least, most, pick
from gerund.ops.core.operator import Operand, dtype_of
from gerund.ops.recurrent import GATES, backwards, recurrent_shapes

OP_TYPES = frozenset(GATES)

# A block of inputs should stay in L2 while the panels pass it.
_BLOCK_FLOATS = 64 * 1024
# The samples of one chain. With more, a step's sums would crowd its weights out of the cache.
_MOST_ROWS = 4 * TILE_ROWS
# The least multiplications worth a thread: in a whole chain, and between two waits of a team.
_SMALLEST_CHAIN = 100_000
_SMALLEST_PART = 32_000


class Recurrence:
    name = "recurrent"

    def __init__(self, node: Node, cell: Cell, context: Context) -> None:
        self._context, self._stages = context, len(cell.stages)
        self._weights, self._width = Weights(node, cell, context), panel_width(context.machine)
        self._batch_first = bool(node.attrs.get("layout"))
        self._first_backward = backwards(node).count(False)
        dtype, lengths = dtype_of(node, 0), dtype_of(node, 4) if node.optional_input(4) else INT32
        self._start = context.compile(StartStates(dtype, lengths))
        self._multiply = context.compile(MultiplyInputs(dtype))
        self._run = context.compile(RunSteps(cell, dtype))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        x, weights = inputs[0], self._weights
        assert x is not None
        steps, batch = x[1::-1] if self._batch_first else x[:2]
        if not (steps and batch):
            return None
        directions, size, columns = weights.directions, weights.size, weights.columns
        rows, chains, members = self._share(steps, batch)
        floats, scratch_bytes = thread_areas(
            products=directions * steps * batch * columns,
            vectors=directions * batch * STATE_VECTORS * weights.padded,
            lengths=2 * batch,
            words=2 * chains * team_words(members),
        )
        scratch = {name: Ref.scratch(4 * start) for name, start in floats.items()}
        if self._batch_first:
            of_states = Strides(time=0, direction=size, sample=directions * size)
            time, sample, of_history = columns, steps * columns, (directions, 1, steps * directions)
        else:
            of_states = Strides(time=0, direction=batch * size, sample=size)
            time, sample, of_history = batch * columns, columns, (directions * batch, batch, 1)
        state = StateArguments(
            vectors=scratch["vectors"],
            lengths=scratch["lengths"],
            words=scratch["words"],
            steps=steps,
            directions=directions,
            batch=batch,
            size=size,
            padded=weights.padded,
            strides=of_states,
        )
        start = StartArguments(
            state=state,
            lengths=Ref.input(4),
            hidden=Ref.input(5),
            cell=Ref.input(6),
            word_count=chains * team_words(members),
        )
        run = StepArguments(
            state=state,
            inputs=scratch["products"],
            input_strides=Strides(time=time, direction=steps * batch * columns, sample=sample),
            weights=weights.recurrence,
            bias=weights.bias,
            extras=weights.extras,
            numbers=weights.numbers,
            history=Ref.output(0),
            hidden=Ref.output(1),
            cell=Ref.output(2),
            history_strides=Strides(
                time=of_history[0] * size,
                direction=of_history[1] * size,
                sample=of_history[2] * size,
            ),
            first_backward=self._first_backward,
            block_rows=rows,
            members=members,
            team_words=team_words(members),
        )
        phases = [
            self._start.phase(1, start),
            self._input_phase(steps * batch, x[2], scratch["products"]),
            self._run.phase(chains * members, run),
        ]
        return CpuLaunch(
            phases,
            scratch_bytes,
            thread_bytes=4 * rows * columns,
            explain=lambda length: f"the sequence length {length} is not within [0, {steps}]",
        )

    def _share(self, steps: int, batch: int) -> tuple[int, int, int]:
        """The samples in a chain, the number of chains, and the tiles that share each."""
        weights, threads = self._weights, self._context.threads
        work = weights.size * weights.columns
        spare = max(threads // weights.directions, 1)
        # Threads that split the samples never wait for each other, but each reads all weights.
        fewest = TILE_ROWS if work >= 2 * _SMALLEST_PART else 1
        wanted = least(spare, batch // fewest, steps * batch * work // _SMALLEST_CHAIN)
        blocks = most(ceil_div(batch, _MOST_ROWS), wanted)
        rows = ceil_div(batch, pick(blocks > spare, ceil_div(blocks, spare) * spare, blocks))
        blocks = ceil_div(batch, rows)
        parts = rows * work // (self._stages * _SMALLEST_PART)
        members = least(spare // blocks, parts, weights.padded // self._width)
        return rows, blocks * weights.directions, most(members, 1)

    def _input_phase(self, rows: int, depth: int, products: Ref) -> Phase:
        weights = self._weights
        groups, panels = weights.directions, weights.columns // self._width
        tallest = most(_BLOCK_FLOATS // depth, _MOST_ROWS)
        work = most(rows, TILE_ROWS) * depth * groups * weights.columns
        shares = Shares.of(rows, tallest, groups, panels, work, self._context.threads)
        arguments = InputArguments(
            x=Ref.input(0),
            weights=weights.input,
            products=products,
            depth=depth,
            share=shares.arguments(rows, groups, panels),
        )
        return self._multiply.phase(shares.blocks * groups * shares.chunks, arguments)


def supports(node: Node) -> bool:
    if node.op_type not in OP_TYPES or node.domain or dtype_of(node, 0) not in SINGLE_OR_HALF:
        return False
    constants = filter(None, map(node.optional_input, CONSTANT_INPUTS))
    if not all(value.constant is not None and value.constant.size for value in constants):
        return False
    return is_row_major(node) and _is_well_formed(node)


def _is_well_formed(node: Node) -> bool:
    """Whether the constants can be packed. If not, the operator says what is wrong with them."""
    operands = [
        Operand(value.constant.shape) if value and value.constant is not None else None
        for value in (node.optional_input(i) if i in CONSTANT_INPUTS else None for i in range(1, 8))
    ]
    try:
        recurrent_shapes(node, Operand((1, 1, *(node.input(1).shape or ())[-1:])), *operands)
        return Cell.of(node) is not None
    except ValueError:
        return False


def prepare(node: Node, context: Context) -> Recurrence:
    cell = Cell.of(node)
    assert cell is not None
    return Recurrence(node, cell, context)
