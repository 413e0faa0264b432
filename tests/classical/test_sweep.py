"""Exported estimators against ONNX Runtime, and against the libraries that trained them."""

import copy

import numpy as np
import onnx
import pytest

from benchmarks.models import model_path
from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.loading import load_model
from tests.classical.peer import assert_same, peer_session
from tests.daemon.harness import Daemon

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
pytest.importorskip("skl2onnx")

from sklearn.base import clone  # noqa: E402

from benchmarks.models.classical import request, to_onnx  # noqa: E402
from tests.classical.estimators import DATA, SWEEP, UNFAITHFUL, WRONG_IN_THE_PEER  # noqa: E402

TRAINING = 200


def peer_outputs(model, feeds):
    model = copy.deepcopy(model)
    for node in model.graph.node:
        # Its default locale is seldom installed.
        if node.op_type == "StringNormalizer":
            node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
    return [
        np.float32([list(row.values()) for row in output]) if isinstance(output, list) else output
        for output in peer_session(model).run(None, feeds)
    ]


def predictions(estimator, x):
    if hasattr(estimator, "predict_proba"):
        shares = estimator.predict_proba(x)
        labels = estimator.predict(x)
        # XGBoost gives a column for each class when it has two of them as many.
        return [labels if labels.ndim == 1 else shares.argmax(1), shares]
    found = estimator.predict(x) if hasattr(estimator, "predict") else estimator.transform(x)
    return [found.toarray() if hasattr(found, "toarray") else found]


def is_faithful(outputs, predicted):
    """The libraries compute in float64, and give a lone column as a vector."""
    return all(
        np.allclose(ours.reshape(theirs.shape), theirs, 1e-3, 1e-4)
        if ours.dtype.kind == "f"
        else np.array_equal(ours.reshape(theirs.shape), theirs)
        for ours, theirs in zip(outputs, predicted, strict=False)
    )


@pytest.mark.parametrize("name", SWEEP)
def test_an_exported_estimator(name):
    estimator, data = SWEEP[name]
    x, y = DATA[data]
    fitted = clone(estimator).fit(x[:TRAINING], y[:TRAINING])
    model, rows = to_onnx(fitted, x), x[TRAINING:]
    is_table = hasattr(rows, "columns")
    feeds = {v.name: rows[[v.name]].to_numpy() if is_table else rows for v in model.graph.input}
    expected, predicted = peer_outputs(model, feeds), predictions(fitted, rows)
    assert is_faithful(expected, predicted) == (name not in UNFAITHFUL | WRONG_IN_THE_PEER)
    compiled = compile_model(model, reference=False)
    for device in ("emulator", "cpu"):
        with load_model(compiled, LoadOptions(device)) as loaded:
            result = loaded.run(feeds)
        outputs = list(result.outputs.values())
        if name not in WRONG_IN_THE_PEER:
            assert_same(outputs, expected)
        assert name in UNFAITHFUL or is_faithful(outputs, predicted)
        # These two compute with NaN on purpose.
        assert not result.tripped or name.startswith(("KNNImputer", "PowerTransformer"))


@pytest.mark.parametrize("name", ["forest", "lightgbm", "xgboost"])
def test_a_large_ensemble_through_the_daemon(name):
    path, feeds = model_path(name), request(name)
    with Daemon() as daemon, daemon.client() as client:
        client.load(path, max_batch=2000)
        outputs = client.infer(name, feeds)
        runs = {node["runs"] for node in client.inspect(name)["runtime"]["kernels"]}
    assert_same(outputs.values(), peer_outputs(onnx.load(path), feeds))
    assert runs <= {"native", "view"}
    assert not outputs.tripped
