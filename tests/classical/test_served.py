"""Classical models in a real daemon."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.classical.peer import strings
from tests.cli.gectl import gectl
from tests.compiler.test_exported_models import CASES
from tests.daemon.harness import Daemon
from tests.daemon.support import fails
from tests.ops.single_nodes import f32

HEADER = '<ir_version: 8, opset_import: ["" : 20, "ai.onnx.ml" : 3, "com.microsoft" : 1]>'
# "old" if the first feature is missing or above 10, else "young". The second picks a bonus.
PIPELINE = """(float[n,2] x) => (string[n] label, seq(map(string, float)) p, float[n,1] bonus)
    <int64[1] second = {1}> {
    scaled = ai.onnx.ml.Scaler<offset=[10.0], scale=[0.5]>(x)
    label, shares = ai.onnx.ml.TreeEnsembleClassifier<classlabels_strings=["young","old"],
        nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[0,0,0],
        nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_values=[0.0,0.0,0.0],
        nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], class_treeids=[0,0],
        class_nodeids=[1,2], class_ids=[0,0], class_weights=[0.25,0.875]>(scaled)
    p = ai.onnx.ml.ZipMap<classlabels_strings=["young","old"]>(shares)
    column = ai.onnx.ml.ArrayFeatureExtractor(x, second)
    filled = ai.onnx.ml.Imputer<imputed_value_floats=[3.0], replaced_value_float=nan>(column)
    bonus = ai.onnx.ml.LinearRegressor<coefficients=[2.0]>(filled)
}"""
# Each token is found only after a search to the end of the text.
QUADRATIC = """(string[n] x) => (string[n,m] y) {
    y = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="", tokenexp="a*b|a">(x)
}"""


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client


def saved(folder, name, graph):
    onnx.save(onnx.parser.parse_model(f"{HEADER} {name} {graph}"), folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def test_a_pipeline_is_native_batches_and_takes_missing_features(daemon, client, tmp_path):
    client.load(saved(tmp_path, "ages", PIPELINE), max_batch=8)
    outputs = client.infer("ages", {"x": f32([4, np.nan], [np.nan, 1], [11, 2])})
    assert outputs["label"].tolist() == ["young", "old", "old"]
    assert outputs["p"].tolist() == [[0.75, 0.25], [0.125, 0.875], [0.125, 0.875]]
    assert outputs["bonus"].tolist() == [[6], [2], [4]]
    assert not outputs.tripped
    assert client.infer("ages", {"x": f32([4, np.inf])}).tripped

    runtime = client.inspect("ages")["runtime"]
    assert runtime["classes"] == {"p": ["young", "old"]}
    # Only naming the labels is left to numpy.
    assert [n["op_type"] for n in runtime["kernels"] if n["runs"] == "numpy"] == ["Gather"]
    assert "'young', 'old'" in gectl("--socket", daemon.socket, "inspect", "ages").out


def test_an_expression_cannot_hold_a_worker_past_its_run_limit(client, tmp_path):
    client.load(saved(tmp_path, "slow", QUADRATIC), device="emulator", run_limit=1)
    with fails("worker_failed", "run limit of 1 s"):
        client.infer("slow", {"x": strings("a" * 5_000_000)})


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("version_1").glob("*.gem")), ids=lambda path: path.stem
)
def test_a_file_of_version_1_opens_and_answers_rightly(client, path):
    """The first release wrote these, and answered them wrongly or not at all."""
    (case,), (declared,) = CASES[path.stem]["runs"], client.load(path).inputs
    outputs = client.infer(path.stem, {"x": np.array(case["inputs"]["x"], declared["dtype"])})
    for name, expected in case["outputs"].items():
        np.testing.assert_allclose(outputs[name], expected, 1e-5)
    client.unload(path.stem)
