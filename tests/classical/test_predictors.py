import numpy as np
import pytest
from onnx import numpy_helper

from gerund.compiler import compile_model
from tests.classical.peer import assert_like_the_peer, ml, run
from tests.classical.predictor_calls import (
    PREDICTOR_CALLS,
    classifier,
    ensemble,
    linear,
    machine,
    regressor,
    tree_rows,
)
from tests.compiler.support import refusal
from tests.ops.single_nodes import f32, floats

ROWS = floats(3, 11)


@pytest.mark.parametrize("device", ["emulator", pytest.param("cpu", marks=pytest.mark.models)])
@pytest.mark.parametrize("name", PREDICTOR_CALLS)
def test_gives_what_onnxruntime_gives(name, device):
    assert_like_the_peer(PREDICTOR_CALLS[name], device)


def stump(**changes):
    """Class 4 for a negative number, else class 9."""
    attrs = {
        "classlabels_int64s": [4, 9], "nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0] * 3, "nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"],
        "nodes_values": [0.0] * 3, "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0],
        "class_treeids": [0] * 4, "class_nodeids": [1, 1, 2, 2], "class_ids": [0, 1, 0, 1],
        "class_weights": [0.75, 0.25, 0.125, 0.875],
    }  # fmt: skip
    return ml("TreeEnsembleClassifier", f32([-1], [1]), **attrs | changes)


def test_two_weighed_classes_give_the_label_of_the_higher_score(device):
    """ONNX Runtime answers 1 for both rows, which is not one of the classes."""
    labels, scores = run(stump(base_values=[1.0, 1.25]), device)
    assert labels.tolist() == [4, 9]
    assert scores.tolist() == [[1.75, 1.5], [1.125, 2.125]]


def test_branches_may_share_a_child_and_come_in_any_order(device):
    single = stump(
        nodes_treeids=[0] * 5,
        nodes_nodeids=[0, 1, 2, 7, 8],
        nodes_featureids=[0] * 5,
        nodes_modes=["BRANCH_EQ", "LEAF", "LEAF", "BRANCH_EQ", "BRANCH_EQ"],
        nodes_values=[5.0, 0, 0, -1, 6],
        nodes_truenodeids=[1, 0, 0, 1, 1],
        nodes_falsenodeids=[8, 0, 0, 2, 7],
    )
    assert run(single, device)[0].tolist() == [4, 9]


def test_attributes_that_onnxruntime_demands_have_their_defaults():
    scores = run(linear(ROWS, 3, [1, 2, 3], intercepts=None))[1]
    np.testing.assert_allclose(scores, ROWS @ floats(3, 11).T * 0.02, atol=1e-6)
    scores = run(machine(ROWS, [4], rho=None, kernel_params=None))[0]
    np.testing.assert_allclose(scores, ROWS @ floats(4, 11).T @ floats(1, 4).T, atol=1e-5)


def test_a_regressor_takes_integers_and_a_lone_row(device):
    rows = tree_rows(np.int64)
    (expected,) = run(regressor(rows.astype(np.float32), 3))
    np.testing.assert_array_equal(run(regressor(rows, 3), device)[0], expected, strict=True)
    np.testing.assert_array_equal(run(regressor(rows[0], 3), device)[0], expected[:1], strict=True)


def test_a_target_that_no_leaf_weighs_keeps_its_base_value(device):
    """ONNX Runtime gives 0."""
    (scores,) = run(regressor(tree_rows(), n_targets=2, base_values=[0.0, 0.5]), device)
    assert scores[:, 1].tolist() == [0.5] * len(scores)


def test_an_ensemble_of_float16_is_summed_in_float32(device):
    (ours,), (wide,) = run(ensemble(tree_rows(np.float16)), device), run(ensemble(tree_rows()))
    np.testing.assert_allclose(ours, wide.astype(np.float16), 2e-3, strict=True)


@pytest.mark.parametrize("name", ["trees-boosted", "linear-binary-NONE", "svm-one-class"])
def test_no_rows_give_no_answers(name, device):
    single = PREDICTOR_CALLS[name]
    empty = ml(single.op_type, single.inputs[0][:0], **single.attrs)
    assert [len(output) for output in run(empty, device)] == [0] * single.outputs


CYCLE = {"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"], "nodes_falsenodeids": [2, 2, 0]}
X = tree_rows()


@pytest.mark.parametrize(
    ("single", "message"),
    [
        (stump(nodes_truenodeids=[0, 0, 0]), "has a cycle"),
        (stump(**CYCLE), "has a cycle"),
        (ensemble(X, nodes_trueleafs=[0] * 28, nodes_truenodeids=[1] * 28), "has a cycle"),
        (stump(nodes_truenodeids=[5, 0, 0]), "names node 5, which tree 0 does not have"),
        (stump(nodes_treeids=[0, 0, 1]), "names node 2, which tree 0 does not have"),
        (stump(class_treeids=[0, 0, 0, 3]), "names node 2, which tree 3 does not have"),
        (stump(nodes_nodeids=[0, 1, 1]), "tree 0 has two nodes with the id 1"),
        (stump(class_ids=[0, 1, 0, 2]), "class_ids holds 2, which is not from 0 to 1"),
        (stump(nodes_featureids=[-1, 0, 0]), "nodes_featureids holds -1"),
        (stump(nodes_values=[0.0]), "nodes_values has 1 elements, not 3"),
        (stump(nodes_modes=["BRANCH", "LEAF", "LEAF"]), "nodes_modes holds 'BRANCH'"),
        (stump(classlabels_int64s=None), "no class labels"),
        (stump(post_transform="TANH"), "post_transform is 'TANH'"),
        (ml("TreeEnsembleRegressor", X, n_targets=1), "it has no trees"),
        (regressor(X, n_targets=2**40), "n_targets is 1099511627776"),
        (classifier(X, [1, 2, 3], base_values=[0.0] * 4), "base_values has 4 elements, not 3"),
        (ensemble(X, tree_roots=[28]), "tree_roots holds 28"),
        (ensemble(X, nodes_trueleafs=[1] * 28, nodes_truenodeids=[32] * 28), "holds 32"),
        (ensemble(X, membership_values=numpy_helper.from_array(f32(1))), "has 1 sets for"),
        (ensemble(X, aggregate_function=4), "aggregate_function holds 4"),
        (linear(ROWS, 3, targets=2), "33 elements, which do not make 2 rows"),
        (linear(ROWS, 3, [1, 2]), "3 intercepts for 2 classes"),
        (machine(ROWS, [2, 3], vectors_per_class=[6, -1]), "cannot be [6, -1]"),
        (machine(ROWS, [2, 3], coefficients=[1.0]), "coefficients has 1 elements, not 5"),
        (machine(ROWS, [2, 3], prob_a=[1.0]), "prob_b has 0 elements, not 1"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_malformed_model_is_refused_at_load(single, message):
    refused = refusal(compile_model, single.model())
    assert refused.startswith(f"invalid_model: {single.op_type} 'it'")
    assert message in refused


@pytest.mark.parametrize(
    "single", [stump(nodes_featureids=[1, 0, 0]), linear(X, 1), machine(X, [2, 2])], ids=str
)
def test_rows_with_too_few_features_are_refused(single, device):
    assert "features, but needs" in refusal(run, single, device)
