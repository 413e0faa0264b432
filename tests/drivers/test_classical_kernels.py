"""The predictors' kernels and TopK against their numpy kernels, beside pages that trap."""

import numpy as np
import pytest

from gerund.ops import evaluate
from tests.classical.peer import assert_same, ml, node_of
from tests.classical.predictor_calls import PREDICTOR_CALLS, tree_rows
from tests.drivers.harness import WIDTHS, run_node
from tests.drivers.nodes import assert_like_numpy, integers, make_node, sample

PREDICTORS = [
    "trees-regressor-float64",
    "trees-classifier-int64",
    "trees-many-classes",
    "trees-binary-LOGISTIC-1-[0.1]",
    "trees-ensemble-AVERAGE",
    "trees-only-a-leaf",
    "linear-classifier-int32",
    "linear-regressor-3-SOFTMAX_ZERO",
    "svm-classifier-POLY",
    "svm-classifier-float64",
    "svm-one-class",
]


@pytest.mark.parametrize(
    ("name", "lanes"), [(name, WIDTHS[i % 3]) for i, name in enumerate(PREDICTORS)]
)
def test_a_predictor_on_any_number_of_rows(name, lanes):
    node, (rows,) = node_of(PREDICTOR_CALLS[name]), PREDICTOR_CALLS[name].inputs
    for count in (1, 17, 1100):
        x = np.resize(rows, (count, rows.shape[1]))
        outputs, tripped = run_node(node, [x], lanes=lanes)
        assert_same(outputs, evaluate(node, [x]))
        assert not tripped


@pytest.mark.parametrize("name", ["linear-classifier-2-LOGISTIC", "svm-regressor-RBF"])
def test_the_guard_sees_an_infinite_feature_that_the_scores_hide(name):
    x = PREDICTOR_CALLS[name].inputs[0].copy()
    x[-1, -1] = np.inf
    outputs, tripped = run_node(node_of(PREDICTOR_CALLS[name]), [x])
    assert np.isfinite(outputs[-1]).all()
    assert tripped


@pytest.mark.parametrize("fillers", [[7.0], [1.0, 2, 3, 4, 5]])
def test_an_imputer_fills_gaps_and_trips_the_guard_on_what_remains(fillers):
    x = np.nan_to_num(tree_rows(), nan=np.nan, posinf=1, neginf=1)
    node = node_of(ml("Imputer", x, imputed_value_floats=fillers, replaced_value_float=np.nan))
    outputs, tripped = run_node(node, [x])
    assert_same(outputs, [np.where(np.isnan(x), np.float32(fillers), x)])
    assert not tripped
    assert run_node(node, [tree_rows()])[1]


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [("float32", 1), ("float64", 0), ("float16", 1), ("int8", 0), ("uint64", 1)],
)
def test_top_k_keeps_the_first_of_equals(dtype, largest):
    x = (
        (sample((3, 70, 41), "float32") * 3)
        .round()
        .clip(0 if dtype[0] == "u" else -9)
        .astype(dtype)
    )
    if x.dtype.kind == "f":
        x.flat[::37], x.flat[5::41], x.flat[7::43] = np.nan, np.inf, -np.inf
    for axis, count in ((-1, 1), (-1, 5), (-1, 41), (1, 6), (0, 2)):
        options = {"outputs": 2, "constant": (1,), "axis": axis, "largest": largest}
        assert_like_numpy("TopK", x, integers(count), **options)


def test_top_k_trips_the_guard_on_what_it_leaves_out():
    x = sample((2, 50))
    node = make_node("TopK", [x, integers(2)], outputs=2, constant=(1,))
    assert not run_node(node, [x, None])[1]
    x[1, 30] = -np.inf
    assert run_node(node, [x, None])[1]
