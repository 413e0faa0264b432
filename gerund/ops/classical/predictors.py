"""Classifiers and regressors: rows of features in, and for each a label or scores out."""

from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np

from gerund.graph import Array, DType, Node, Shape
from gerund.graph.dtypes import FLOAT32, FLOAT_TYPES
from gerund.ops.classical import linear, svm, tree_attributes
from gerund.ops.classical.attributes import DOMAIN, FEATURE_TYPES, class_labels
from gerund.ops.classical.forest import Forest
from gerund.ops.core.decoding import once_per_node
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import below, common_dtype, differ, operands

Model: TypeAlias = Forest | linear.LinearModel | svm.SupportVectors

_READERS: MappingProxyType[str, Callable[[Node], Model]] = MappingProxyType(
    {
        "LinearClassifier": linear.read_classifier,
        "LinearRegressor": linear.read_regressor,
        "SVMClassifier": svm.read_classifier,
        "SVMRegressor": svm.read_regressor,
        "TreeEnsemble": tree_attributes.read_ensemble,
        "TreeEnsembleClassifier": tree_attributes.read_classifier,
        "TreeEnsembleRegressor": tree_attributes.read_regressor,
    }
)


class Predictor(NamedTuple):
    model: Model
    # None for a regressor.
    labels: Array | None


def is_predictor(node: Node) -> bool:
    return node.domain == DOMAIN and node.op_type in _READERS


@once_per_node
def predictor_of(node: Node) -> Predictor:
    labels = class_labels(node) if node.op_type.endswith("Classifier") else None
    return Predictor(_READERS[node.op_type](node), labels)


def _dtype(node: Node) -> DType | list[DType]:
    keeps_type = node.op_type == "TreeEnsemble"
    dtype = common_dtype(node, allowed=FLOAT_TYPES if keeps_type else FEATURE_TYPES)
    labels = predictor_of(node).labels
    if labels is None:
        return dtype if keeps_type else FLOAT32
    return [labels.dtype, FLOAT32]


def _shape(node: Node, x: Operand) -> Shape | list[Shape]:
    model, labels = predictor_of(node)
    if len(x.shape) not in (1, 2):
        raise ValueError(f"its input has rank {len(x.shape)}, but needs rank 1 or 2")
    rows, features = (1, *x.shape)[-2:]
    # Trees may leave the last features unused.
    if (below if isinstance(model, Forest) else differ)(features, model.features):
        raise ValueError(f"a row has {features} features, but needs {model.features}")
    scores = (rows, model.decision.width)
    return scores if labels is None else [(rows,), scores]


def _predict(node: Node, x: Array) -> Array | list[Array]:
    _shape(node, *operands(x))
    model, labels = predictor_of(node)
    winners, raw = model.predict(np.atleast_2d(x))
    scores = model.decision.transformed(raw)
    return scores if labels is None else [labels[winners], scores]


def by_rows(node: Node, x: Operand, *others: Operand) -> Iterator[Cut]:
    """A vector is a single row."""
    if len(x.shape) > 1:
        yield Cut((0,), 0)


OPERATORS = tuple(
    Operator(name, _shape, _predict, _dtype, cut=by_rows, domain=DOMAIN) for name in _READERS
)
