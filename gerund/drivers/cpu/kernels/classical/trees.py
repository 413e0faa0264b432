"""Tree ensembles. The trees are data, so a forest of any size compiles in the same short time.

A test's outcome is unpredictable, so it picks the next node by arithmetic and never by a branch.
A step then waits for three loads in a row, which the steps of the group's other rows overlap.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import and_

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.classical.answers import (
    Answer,
    Columns,
    RowArguments,
    Rows,
    native_model,
    packed,
)
from gerund.drivers.cpu.kernels.classical.tree_table import (
    COLUMN,
    LIMIT,
    LOW,
    NODE_SIZE,
    tree_table,
)
from gerund.drivers.cpu.parts.ordering import key_type, sort_key
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import INT64
from gerund.ops.classical.forest import Forest
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"})

# Rows that go down a tree together, each in a register.
_GROUP = 8
# A block of rows goes through one tree after another, with its keys and sums in the L1 cache.
_BLOCK_BYTES = 24 * 1024
_LARGEST_BLOCK = 128
# A walk down one tree costs as much as this many elements of a cheap operator.
_WALK_COST = 64


class WalkArguments(Arguments):
    rows: RowArguments
    # The first branch of a `TreeTable`, and its other two arrays.
    nodes: Memory
    roots: Memory
    columns: Memory
    tree_count: Integer
    column_count: Integer
    # Each leaf's weights, and what is added to their sums after division by `divisor`.
    weights: Memory
    bases: Memory
    divisor: Integer
    block_rows: Integer


@dataclass(frozen=True)
class WalkTrees:
    source: DType
    dtype: DType
    # A leaf's weights are `vectors` of `lanes`, and a row's sums take `sum_count` elements.
    vectors: int
    lanes: int
    sum_count: int
    answer: Answer

    def emit(self, k: TileCode, a: WalkArguments) -> None:
        scores = Columns(k.thread_scratch(self.dtype), _GROUP)
        sums = scores.memory + self.answer.decision.width * _GROUP
        keys = (sums + a.block_rows * self.sum_count).view(key_type(self.dtype))
        start, stop = k.part(a.rows.rows, a.rows.per_tile)
        for first in k.range(start, stop, a.block_rows):
            count = (stop - first).at_most(a.block_rows)
            for row in k.range(0, count, _GROUP):
                self._make_keys(k, a, first + row, Columns(keys + row * a.column_count, _GROUP))
                for column in k.range(self.sum_count):
                    Columns(sums + row * self.sum_count, _GROUP)[column] = 0
            for tree in k.range(a.tree_count):
                root = a.roots.of(INT64)[tree]
                for row in k.range(0, count, _GROUP):
                    leaves = self._descend(k, a, root, keys + row * a.column_count)
                    self._add(k, a, leaves, sums + row * self.sum_count)
            for row in k.range(0, count, _GROUP):
                for target in k.range(self.answer.decision.columns):
                    own = sums + (row * self.sum_count + target)
                    total = _gathered([own[lane * self.sum_count] for lane in range(_GROUP)])
                    base = a.bases.of(self.dtype)[target]
                    scores[target] = total / a.divisor.to(self.dtype) + base
                self.answer.emit(k, a.rows, first + row, scores)

    def _make_keys(self, k: TileCode, a: WalkArguments, first: Val, keys: Columns) -> None:
        """Lanes past the last row repeat it."""
        x, columns = a.rows.x.of(self.source), a.columns.of(INT64)
        rows = [x + (first + i).at_most(a.rows.rows - 1) * a.rows.features for i in range(_GROUP)]
        for column in k.range(a.column_count):
            feature, nan_key = columns[2 * column], columns[2 * column + 1]
            numbers = _gathered([row[feature] for row in rows]).to(self.dtype)
            keys[column] = sort_key(numbers, nan_key.to(keys.memory.dtype))

    def _descend(self, k: TileCode, a: WalkArguments, root: Val, keys: Pointer) -> list[Val]:
        fields, links = a.nodes.of(keys.dtype), a.nodes.of(f"i{keys.dtype.itemsize}")
        places = [k.variable(root) for _ in range(_GROUP)]
        with k.loop(lambda: reduce(and_, (place.value for place in places)) >= 0):
            for lane, place in enumerate(places):
                node = fields + place.value
                is_high = node[LIMIT] < (keys + lane)[node[COLUMN]]
                side = place.value + is_high.to(INT64)
                # Frozen, the sum stays one add with carry. LLVM would split it, and then spill.
                place.value = (links + LOW)[side.derive(f"freeze {side.typed}")].to(INT64)
        return [place.value for place in places]

    def _add(self, k: TileCode, a: WalkArguments, leaves: list[Val], sums: Pointer) -> None:
        width, starts = self.vectors * self.lanes, a.nodes.of(key_type(self.dtype)) + LIMIT
        for lane, leaf in enumerate(leaves):
            own = sums + lane * self.sum_count + starts[leaf]
            weights = a.weights.of(self.dtype) + (~leaf >> (NODE_SIZE.bit_length() - 1)) * width
            for at in k.range(0, width, self.lanes):
                own.store(at, own.load(at, self.lanes) + weights.load(at, self.lanes))


def _gathered(scalars: list[Val]) -> Val:
    vector = scalars[0].splat(len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        vector = vector.with_lane(lane, scalar)
    return vector


class Trees:
    name = "trees"

    def __init__(self, node: Node, forest: Forest, context: Context) -> None:
        weights, table = forest.leaves.weights, tree_table(forest, _GROUP)
        (leaf_count, width), itemsize = weights.shape, weights.itemsize
        lanes = min(context.machine.lanes, 1 << (width - 1).bit_length())
        padding = -width % lanes
        sum_count, columns = len(forest.bases) + padding, len(table.columns)
        vectors, answer = (width + padding) // lanes, Answer.of(node)
        spec = WalkTrees(dtype_of(node), weights.dtype, vectors, lanes, sum_count, answer)
        self._function = context.compile(spec)
        self._rows = Rows(node, context, _GROUP, _WALK_COST * len(table.roots) + columns)
        # A leaf reads column 0 too.
        row_bytes = (max(1, columns) + sum_count) * itemsize
        block_rows = min(_LARGEST_BLOCK, max(1, _BLOCK_BYTES // row_bytes // _GROUP) * _GROUP)
        self._thread_bytes = block_rows * row_bytes + forest.decision.width * _GROUP * itemsize
        nodes = packed(context, table.nodes)
        self._arguments = partial(
            WalkArguments,
            nodes=nodes._replace(offset=nodes.offset + leaf_count * NODE_SIZE * itemsize),
            roots=packed(context, table.roots),
            columns=packed(context, table.columns) if columns else Ref.null(),
            tree_count=len(table.roots),
            column_count=columns,
            weights=packed(context, np.pad(weights, ((0, 0), (0, padding)))),
            bases=packed(context, forest.bases),
            divisor=len(table.roots) if forest.aggregate == "AVERAGE" else 1,
            block_rows=block_rows,
        )

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        tiles, rows = self._rows.share_out(inputs[0])
        phase = self._function.phase(tiles, self._arguments(rows=rows))
        return CpuLaunch([phase], thread_bytes=self._thread_bytes)


def supports(node: Node) -> bool:
    model = native_model(node)
    return isinstance(model, Forest) and model.aggregate in ("SUM", "AVERAGE")


def prepare(node: Node, context: Context) -> Trees:
    forest = native_model(node)
    assert isinstance(forest, Forest)
    return Trees(node, forest, context)
