"""The end that all predictors share: from a group of rows' raw scores to the node's outputs."""

from dataclasses import dataclass
from typing import Self

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, computed_as, select
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.parts.emitter import check
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType, Node
from gerund.graph.dtypes import INT32, INT64
from gerund.lower.expression import Check, check_for
from gerund.ops.classical.decisions import NEGLIGIBLE, Decision
from gerund.ops.classical.predictors import Model, is_predictor, predictor_of


class Columns:
    """A table in scratch memory with a vector for each column, which holds a group of rows."""

    def __init__(self, memory: Pointer, lanes: int) -> None:
        self.memory, self.lanes = memory, lanes

    def __getitem__(self, column: int | Val) -> Val:
        return self.memory.load(column * self.lanes, self.lanes)

    def __setitem__(self, column: int | Val, value: Val | float) -> None:
        self.memory.store(column * self.lanes, value, self.lanes)

    def highest(self, k: TileCode, count: int) -> tuple[Val, Val]:
        """The highest of the first columns, and where it first is."""
        best, place = k.variable(self[0]), k.variable(k.zeros(self.lanes, INT32))
        for column in k.range(1, count):
            is_higher = self[column] > best.value
            best.value = select(is_higher, self[column], best.value)
            place.value = select(is_higher, column.to(INT32), place.value)
        return best.value, place.value


class RowArguments(Arguments):
    x: Memory
    labels: Memory
    scores: Memory
    # The label of each class.
    classes: Memory
    rows: Integer
    features: Integer
    per_tile: Integer


@dataclass(frozen=True)
class Answer:
    decision: Decision
    has_labels: bool
    dtype: DType
    stored: Check

    @classmethod
    def of(cls, node: Node) -> Self:
        (model, labels), scores = predictor_of(node), node.outputs[-1]
        assert scores is not None
        assert scores.dtype is not None
        return cls(model.decision, labels is not None, scores.dtype, check_for(scores))

    def emit(
        self, k: TileCode, a: RowArguments, first: Val, scores: Columns, winners: Val | None = None
    ) -> None:
        """Write the rows from `first` on. `scores` has room for the decision's width."""
        count, width = (a.rows - first).at_most(scores.lanes), self.decision.width
        if self.has_labels:
            winners = self._winners(k, scores) if winners is None else winners
            for row in k.range(count):
                a.labels.of(INT64)[first + row] = a.classes.of(INT64)[winners.lane(row)]
        self._transform(k, scores)
        target = a.scores.of(self.dtype) + first * width
        for column in k.range(width):
            results = scores[column].to(computed_as(self.dtype))
            check(k, target.rounded(results), self.stored)
            for row in k.range(count):
                target[row * width + column] = results.lane(row)

    def _winners(self, k: TileCode, scores: Columns) -> Val:
        if self.decision.split:
            column, threshold = self.decision.split
            return (scores[column] > threshold).to(INT32)
        return scores.highest(k, self.decision.columns)[1]

    def _transform(self, k: TileCode, scores: Columns) -> None:
        width, transform = self.decision.width, self.decision.transform
        if self.decision.mirror:
            scores[1] = lone = scores[0]
            scores[0] = 1 - lone if self.decision.mirror == "complement" else -lone
        if transform == "SIGN":
            scores[0] = select(scores[0] > 0, scores[0].like(1), -1)
        elif transform == "LOGISTIC":
            for column in k.range(width):
                scores[column] = maths.sigmoid(scores[column])
        elif transform != "NONE":
            peak = scores.highest(k, width)[0]
            total = k.variable(peak.like(0))
            for column in k.range(width):
                power = maths.exp(scores[column] - peak)
                if transform == "SOFTMAX_ZERO":
                    power = select(abs(scores[column]) <= NEGLIGIBLE, 0, power)
                scores[column] = power
                total.value += power
            for column in k.range(width):
                scores[column] /= total.value


def native_model(node: Node) -> Model | None:
    """The node's model, if `Answer` can write its outputs."""
    if not is_predictor(node) or None in node.outputs or node.touches_objects:
        return None
    model = predictor_of(node).model
    return None if model.decision.transform == "PROBIT" else model


def packed(context: Context, table: Array) -> Ref:
    """A table that no other node shares."""
    return Ref.packed(context.pack(object(), (), lambda: table))


class Rows:
    """Fills in `RowArguments` for a kernel that takes `group` rows at a time, each at `cost`."""

    def __init__(self, node: Node, context: Context, group: int, cost: int) -> None:
        self._context, self._group, self._cost = context, group, cost
        labels = predictor_of(node).labels
        self._classes = Ref.null() if labels is None else packed(context, labels)
        self._scores = Ref.output(len(node.outputs) - 1)

    def share_out(self, shape: tuple[int, ...] | None) -> tuple[int, RowArguments]:
        """The number of tiles, and their arguments."""
        rows, features = (1, *(shape or ()))[-2:]
        tiles, per_tile = self._context.split(rows, self._cost, self._group)
        return tiles, RowArguments(
            x=Ref.input(0),
            labels=Ref.output(0),
            scores=self._scores,
            classes=self._classes,
            rows=rows,
            features=features,
            per_tile=per_tile,
        )
