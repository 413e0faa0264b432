"""Support vector machines, as libsvm stores and evaluates them."""

from dataclasses import dataclass

import numpy as np

from gerund.graph import Array, Node
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT64
from gerund.ops.classical.attributes import class_labels, listed, listed_or_zeros, matrix
from gerund.ops.classical.decisions import (
    Decision,
    for_columns,
    for_two_classes,
    logistic,
    post_transform,
)
from gerund.ops.classical.linear import LinearModel
from gerund.ops.core.rules import choice

# libsvm's bounds. Its iteration stops early, so only the same bounds give the same probabilities.
LEAST_PROBABILITY = 1e-7
COUPLING_TOLERANCE = 0.005
MOST_COUPLING_ROUNDS = 100


@dataclass(frozen=True, eq=False)
class SupportVectors:
    """A classifier scores each pair of classes, in the order (0, 1), (0, 2), ... (1, 2)."""

    # [vectors, features], class by class, and how many each class has. A regressor has one class.
    vectors: Array
    counts: Array
    # Row r weighs each vector against the r-th of the classes other than its own.
    coefficients: Array
    intercepts: Array
    kernel: str
    # gamma, coef0 and degree.
    parameters: Array
    # [2, pairs]: the slope and offset that turn each pair's score into a probability.
    calibration: Array | None
    decision: Decision

    @property
    def features(self) -> int:
        return int(self.vectors.shape[1])

    def predict(self, rows: Array) -> tuple[Array, Array]:
        similarities = self._similarities(rows.astype(FLOAT32).astype(FLOAT64))
        classes, edges = len(self.counts), np.cumsum(self.counts)[:-1]
        parts = np.split(similarities, edges, 1), np.split(self.coefficients, edges, 1)
        sums = np.stack([own @ weights.T for own, weights in zip(*parts, strict=True)], 1)
        if classes == 1:
            return np.zeros(len(rows), np.intp), sums[:, 0] + self.intercepts
        first, second = np.triu_indices(classes, 1)
        scores = sums[:, first, second - 1] + sums[:, second, first] + self.intercepts
        votes = np.zeros((len(rows), classes), INT64)
        np.add.at(votes, (np.arange(len(rows))[:, None], np.where(scores > 0, first, second)), 1)
        if self.calibration is not None:
            chances = logistic(-(scores * self.calibration[0] + self.calibration[1]))
            beats = np.zeros((len(rows), classes, classes))
            beats[:, first, second] = chances.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
            beats[:, second, first] = 1 - beats[:, first, second]
            scores = _coupled(beats)
        return votes.argmax(1), scores

    def _similarities(self, rows: Array) -> Array:
        gamma, offset, degree = self.parameters.tolist()
        vectors = self.vectors.astype(FLOAT64)
        dots: Array = rows @ vectors.T
        match self.kernel:
            case "POLY":
                return np.asarray((gamma * dots + offset) ** degree)
            case "SIGMOID":
                return np.asarray(np.tanh(gamma * dots + offset))
            case "RBF":
                squares = np.square(rows).sum(1, keepdims=True) + np.square(vectors).sum(1)
                return np.asarray(np.exp(-gamma * (squares - 2 * dots).clip(0)))
        return dots


def _coupled(beats: Array) -> Array:
    """Class probabilities from the chance that class i beats class j, at [row, i, j].

    The second method of Wu, Lin and Weng: minimise p'Qp where p adds up to 1, a class at a time.
    """
    rows, classes = beats.shape[:2]
    q = -beats * beats.mT
    q[:, range(classes), range(classes)] = np.square(beats).sum(1)
    p = np.full((rows, classes), 1 / classes)
    for _ in range(MOST_COUPLING_ROUNDS):
        unsettled = np.abs(_gaps(q, p)).max(1) >= COUPLING_TOLERANCE / classes
        if not unsettled.any():
            break
        for i in range(classes):
            p[:, i] += np.where(unsettled, _gaps(q, p)[:, i] / q[:, i, i], 0)
            p /= p.sum(1, keepdims=True)
    return p


def _gaps(q: Array, p: Array) -> Array:
    """p'Qp - Qp, which is 0 at the minimum."""
    slopes = np.einsum("rij,rj->ri", q, p)
    return np.asarray((p * slopes).sum(1, keepdims=True) - slopes)


def read_classifier(node: Node) -> SupportVectors | LinearModel:
    classes, transform = len(class_labels(node)), post_transform(node)
    if not listed(node, "vectors_per_class", INT64).any():
        return _read_linear(node, for_columns(classes, transform))
    counts, pairs = listed(node, "vectors_per_class", INT64, classes), classes * (classes - 1) // 2
    if classes < 2 or counts.min() < 0:
        raise ValueError(f"vectors_per_class cannot be {counts.tolist()}")
    if len(listed(node, "prob_a")) or len(listed(node, "prob_b")):
        calibration = np.stack([listed(node, n, FLOAT32, pairs) for n in ("prob_a", "prob_b")])
        return _read(node, counts, for_columns(classes, transform), calibration)
    if classes > 2:
        return _read(node, counts, for_columns(pairs, transform))
    mirrored = for_two_classes(transform, "negation" if transform == "NONE" else "complement")
    return _read(node, counts, mirrored)


def read_regressor(node: Node) -> SupportVectors | LinearModel:
    decision = Decision(1, "SIGN" if node.attrs.get("one_class") else "NONE")
    count = node.attrs.get("n_supports", 0)
    return _read(node, np.array([count]), decision) if count else _read_linear(node, decision)


def _read_linear(node: Node, decision: Decision) -> LinearModel:
    weights, rho = matrix(node, "coefficients", decision.columns), listed(node, "rho")
    return LinearModel(weights, np.full(len(weights), rho[:1].sum(), FLOAT32), decision)


def _read(
    node: Node, counts: Array, decision: Decision, calibration: Array | None = None
) -> SupportVectors:
    vectors = matrix(node, "support_vectors", sum(counts.tolist()))
    others = max(1, len(counts) - 1)
    return SupportVectors(
        vectors,
        counts,
        listed(node, "coefficients", FLOAT32, others * len(vectors)).reshape(others, -1),
        listed_or_zeros(node, "rho", FLOAT32, max(1, len(counts) * others // 2)),
        choice(node, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"),
        listed_or_zeros(node, "kernel_params", FLOAT32, 3),
        calibration,
        decision,
    )
