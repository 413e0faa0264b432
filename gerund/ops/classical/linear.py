"""Linear classifiers and regressors."""

from dataclasses import dataclass

import numpy as np

from gerund.graph import Array, Node
from gerund.graph.dtypes import FLOAT32
from gerund.ops.classical.attributes import class_labels, listed, matrix
from gerund.ops.classical.decisions import Decision, for_columns, for_two_classes, post_transform


@dataclass(frozen=True, eq=False)
class LinearModel:
    # [columns, features] and [columns].
    weights: Array
    intercepts: Array
    decision: Decision

    @property
    def features(self) -> int:
        return int(self.weights.shape[1])

    def predict(self, rows: Array) -> tuple[Array, Array]:
        scores = rows.astype(FLOAT32, copy=False) @ self.weights.T + self.intercepts
        return self.decision.winners(scores), scores


def read_classifier(node: Node) -> LinearModel:
    classes = len(class_labels(node))
    columns = len(listed(node, "intercepts")) or _columns_without_intercepts(node, classes)
    if (columns, classes) == (1, 2):
        return _read(node, for_two_classes(post_transform(node), "complement"))
    if columns != classes:
        raise ValueError(f"it has {columns} intercepts for {classes} classes")
    return _read(node, for_columns(columns, post_transform(node)))


def _columns_without_intercepts(node: Node, classes: int) -> int:
    is_one_row = (node.input(0).shape or ())[-1:] == (len(listed(node, "coefficients")),)
    return 1 if classes == 2 and is_one_row else classes


def read_regressor(node: Node) -> LinearModel:
    return _read(node, for_columns(node.attrs.get("targets", 1), post_transform(node)))


def _read(node: Node, decision: Decision) -> LinearModel:
    weights = matrix(node, "coefficients", decision.columns)
    intercepts = listed(node, "intercepts")
    # ONNX Runtime runs a regressor with another number of intercepts, as if it had none.
    if len(intercepts) != decision.columns:
        intercepts = np.zeros(decision.columns, FLOAT32)
    return LinearModel(weights, intercepts, decision)
