"""Linear classifiers and regressors."""

from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Memory
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.classical.answers import (
    Answer,
    Columns,
    RowArguments,
    Rows,
    native_model,
    packed,
)
from gerund.drivers.cpu.kernels.classical.products import Features, Product
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT32
from gerund.ops.classical.linear import LinearModel

OP_TYPES = frozenset({"LinearClassifier", "LinearRegressor"})


class LinearArguments(Arguments):
    rows: RowArguments
    weights: Memory
    intercepts: Memory


@dataclass(frozen=True)
class LinearScores:
    features: Features
    product: Product
    answer: Answer

    @property
    def score_columns(self) -> int:
        return max(self.product.columns, self.answer.decision.width)

    def emit(self, k: TileCode, a: LinearArguments) -> None:
        scores = Columns(k.thread_scratch(FLOAT32), k.lanes)
        features = Columns(scores.memory + self.score_columns * k.lanes, k.lanes)
        for first in k.range(*k.part(a.rows.rows, a.rows.per_tile), k.lanes):
            self.features.emit(k, a.rows, first, features)
            self.product.emit(k, scores, features, a.weights.of(FLOAT32))
            for column in k.range(self.answer.decision.columns):
                scores[column] += a.intercepts.of(FLOAT32)[column]
            self.answer.emit(k, a.rows, first, scores)


class Linear:
    name = "linear_model"

    def __init__(self, node: Node, model: LinearModel, context: Context) -> None:
        product, lanes = Product.of(model.weights), context.machine.lanes
        spec = LinearScores(Features.of(node), product, Answer.of(node))
        self._function = context.compile(spec)
        self._rows = Rows(node, context, lanes, model.features + model.weights.size // 4)
        self._weights = packed(context, product.pack(model.weights))
        self._intercepts = packed(context, model.intercepts)
        self._thread_bytes = (spec.score_columns + model.features + lanes) * lanes * 4

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        tiles, rows = self._rows.share_out(inputs[0])
        arguments = LinearArguments(rows=rows, weights=self._weights, intercepts=self._intercepts)
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=self._thread_bytes)


def supports(node: Node) -> bool:
    return isinstance(native_model(node), LinearModel)


def prepare(node: Node, context: Context) -> Linear:
    model = native_model(node)
    assert isinstance(model, LinearModel)
    return Linear(node, model, context)
