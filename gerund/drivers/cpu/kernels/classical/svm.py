"""Support vector machines."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from operator import mul

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Memory, Real, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, fma, select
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
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT64
from gerund.ops.classical.svm import (
    COUPLING_TOLERANCE,
    LEAST_PROBABILITY,
    MOST_COUPLING_ROUNDS,
    SupportVectors,
)

OP_TYPES = frozenset({"SVMClassifier", "SVMRegressor"})

_DEGREES = range(1, 17)


class MachineArguments(Arguments):
    rows: RowArguments
    vectors: Memory
    # Where each class's vectors start, and where the last one's end.
    edges: Memory
    coefficients: Memory
    intercepts: Memory
    # A slope and an offset for each pair of classes.
    calibration: Memory
    gamma: Real
    offset: Real


def _add_squared_distance(x: Val, weight: Val, total: Val) -> Val:
    difference = x - weight
    return fma(difference, difference, total)


@dataclass(frozen=True)
class MachineScores:
    features: Features
    # Rows by vectors, and then their similarities by coefficients.
    comparison: Product
    weighing: Product
    kernel: str
    degree: int
    classes: int
    is_calibrated: bool
    answer: Answer

    def tables(self, lanes: int) -> dict[str, int]:
        """How many float32 columns each table in scratch memory takes."""
        return {
            "features": self.comparison.depth + lanes,
            "similarities": self.comparison.columns,
            # In float64, because the two classes' sums nearly cancel.
            "sums": 2 * self.classes * self.weighing.columns,
            "votes": self.classes,
            "scores": self.answer.decision.width,
            "q": self.classes**2 * self.is_calibrated,
            "slopes": self.classes,
        }

    def emit(self, k: TileCode, a: MachineArguments) -> None:
        sizes, scratch = self.tables(k.lanes), k.thread_scratch(FLOAT32)
        starts = zip(sizes, accumulate(sizes.values(), initial=0), strict=False)
        t = {name: Columns(scratch + start * k.lanes, k.lanes) for name, start in starts}
        similarities, edges = t["similarities"], a.edges.of(INT64)
        step = _add_squared_distance if self.kernel == "RBF" else fma
        for first in k.range(*k.part(a.rows.rows, a.rows.per_tile), k.lanes):
            self.features.emit(k, a.rows, first, t["features"])
            self.comparison.emit(k, similarities, t["features"], a.vectors.of(FLOAT32), step=step)
            for vector in k.range(self.weighing.depth):
                similarities[vector] = self._similarity(a, similarities[vector])
            for own in k.range(self.classes):
                sums, span = self._sums(k, t, own), (edges[own], edges[own + 1])
                self.weighing.emit(k, sums, similarities, a.coefficients.of(FLOAT64), span)
            if self.classes == 1:
                t["scores"][0] = (self._sums(k, t, 0)[0] + a.intercepts.of(FLOAT64)[0]).to(FLOAT32)
                self.answer.emit(k, a.rows, first, t["scores"])
                continue
            self._compare_pairs(k, a, t)
            if self.is_calibrated:
                self._couple(k, t["q"], t["scores"], t["slopes"])
            winners = t["votes"].highest(k, self.classes)[1]
            self.answer.emit(k, a.rows, first, t["scores"], winners)

    def _sums(self, k: TileCode, t: dict[str, Columns], own: int | Val) -> Columns:
        memory: Pointer = t["sums"].memory.view(FLOAT64)
        return Columns(memory + own * (self.weighing.columns * k.lanes), k.lanes)

    def _similarity(self, a: MachineArguments, product: Val) -> Val:
        if self.kernel == "LINEAR":
            return product
        scaled = product * a.gamma.to(FLOAT32)
        if self.kernel == "RBF":
            return maths.exp(-scaled)
        base = scaled + a.offset.to(FLOAT32)
        if self.kernel == "SIGMOID":
            return maths.tanh(base)
        return reduce(mul, [base] * self.degree)

    def _compare_pairs(self, k: TileCode, a: MachineArguments, t: dict[str, Columns]) -> None:
        """Count the votes, and write either each pair's score or the matrix that couples them."""
        votes, q, classes, pair = t["votes"], t["q"], self.classes, k.variable(0)
        for i in k.range(classes):
            votes[i] = 0
            if self.is_calibrated:
                q[i * (classes + 1)] = 0
        for i in k.range(classes):
            for j in k.range(i + 1, classes):
                both = self._sums(k, t, i)[j - 1] + self._sums(k, t, j)[i]
                score = (both + a.intercepts.of(FLOAT64)[pair.value]).to(FLOAT32)
                votes[i] += (score > 0).to(FLOAT32)
                votes[j] += (~(score > 0)).to(FLOAT32)
                if self.is_calibrated:
                    line = a.calibration.of(FLOAT32) + 2 * pair.value
                    wins = maths.sigmoid(-fma(score, line[0], line[1]))
                    wins = wins.at_least(LEAST_PROBABILITY).at_most(1 - LEAST_PROBABILITY)
                    loses = 1 - wins
                    q[i * classes + j] = q[j * classes + i] = -wins * loses
                    q[i * (classes + 1)] += loses * loses
                    q[j * (classes + 1)] += wins * wins
                else:
                    t["scores"][pair.value] = score
                pair.value += 1

    def _couple(self, k: TileCode, q: Columns, p: Columns, slopes: Columns) -> None:
        """As the numpy kernel does. `slopes` is Qp and `level` is p'Qp, both kept up to date."""
        classes = self.classes
        level, rounds = k.variable(k.zeros()), k.variable(0)
        for i in k.range(classes):
            total = k.variable(k.zeros())
            for j in k.range(classes):
                total.value += q[i * classes + j]
            p[i], slopes[i] = 1 / classes, total.value / classes
            level.value += slopes[i] / classes
        unsettled = k.variable(level.value < 0)

        def goes_on() -> Val:
            widest = k.variable(k.zeros())
            for i in k.range(classes):
                widest.value = widest.value.at_least(abs(level.value - slopes[i]))
            unsettled.value = widest.value >= COUPLING_TOLERANCE / classes
            return unsettled.value.any() & (rounds.value < MOST_COUPLING_ROUNDS)

        with k.loop(goes_on):
            rounds.value += 1
            for i in k.range(classes):
                change = select(
                    unsettled.value, (level.value - slopes[i]) / q[i * (classes + 1)], 0
                )
                p[i] += change
                shrink, level.value = 1 / (1 + change), 0
                for j in k.range(classes):
                    p[j] *= shrink
                    slopes[j] = fma(change, q[i * classes + j], slopes[j]) * shrink
                    level.value = fma(p[j], slopes[j], level.value)


class SupportVectorMachine:
    name = "support_vectors"

    def __init__(self, node: Node, model: SupportVectors, context: Context) -> None:
        coefficients, lanes = model.coefficients.astype(FLOAT64), context.machine.lanes
        gamma, offset, degree = model.parameters.tolist()
        spec = MachineScores(
            Features.of(node),
            Product.of(model.vectors),
            Product.of(coefficients),
            model.kernel,
            int(degree) if model.kernel == "POLY" else 0,
            len(model.counts),
            model.calibration is not None,
            Answer.of(node),
        )
        self._function = context.compile(spec)
        self._rows = Rows(node, context, lanes, model.vectors.size // 4 + 4 * coefficients.size)
        self._thread_bytes = sum(spec.tables(lanes).values()) * lanes * 4
        calibration = model.calibration
        self._arguments = partial(
            MachineArguments,
            vectors=packed(context, spec.comparison.pack(model.vectors)),
            edges=packed(context, np.append(0, np.cumsum(model.counts))),
            coefficients=packed(context, spec.weighing.pack(coefficients)),
            intercepts=packed(context, model.intercepts.astype(FLOAT64)),
            calibration=Ref.null() if calibration is None else packed(context, calibration.T),
            gamma=gamma,
            offset=offset,
        )

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        tiles, rows = self._rows.share_out(inputs[0])
        phase = self._function.phase(tiles, self._arguments(rows=rows))
        return CpuLaunch([phase], thread_bytes=self._thread_bytes)


def supports(node: Node) -> bool:
    model = native_model(node)
    return isinstance(model, SupportVectors) and (
        model.kernel != "POLY" or model.parameters[2] in _DEGREES
    )


def prepare(node: Node, context: Context) -> SupportVectorMachine:
    model = native_model(node)
    assert isinstance(model, SupportVectors)
    return SupportVectorMachine(node, model, context)
