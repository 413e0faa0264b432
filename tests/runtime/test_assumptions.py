"""Sizes that share a name, and weights that are also inputs: assumed, checked, never demanded."""

from pathlib import Path

import numpy as np
import pytest

import gerund
from gerund.compiler import compile_model
from gerund.format import read_gem
from gerund.runtime.api import LoadOptions
from gerund.runtime.debug.diagnosis import explain
from gerund.runtime.loading import load_model
from tests.compiler.support import refusal
from tests.runtime.support import floats, parse, run_onnxruntime

MEANS = """g (float[batch, length] source, float[batch, length] target) => (y, ones)
    <int64[1] one = {1}> {
    shape = Shape(target)  length = Gather(shape, one)  count = Cast<to = 1>(length)
    total = ReduceSum(target, one)  mean = Div(total, count)  y = Sub(source, mean)
    ones = ConstantOfShape<value = float[1] {1}>(shape) }"""
# Written by the first release from MEANS. Never regenerate it.
VERSION_1 = Path(__file__).parents[1] / "format" / "version-1-namesakes.gem"
LINEAR = """g (float[n, 2] x, float[2, 2] w, float[2] b) => (y)
    <float[2, 2] w = {1, 2, 3, 4}, float[2] b = {10, 20}> {
    product = MatMul(x, w)  shifted = Add(product, b)  y = Relu(shifted) }"""
DEVICES = ["emulator", "cpu", "emulator:0,emulator:1"]


def loaded(text, device="emulator", **options):
    return load_model(compile_model(parse(text), **options), LoadOptions(device))


def assert_answers(model, text, **inputs):
    outputs = model.run(inputs).outputs
    for name, expected in run_onnxruntime(parse(text), inputs).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_of_one_name_may_differ(device):
    with loaded(MEANS, device) as model:
        assert_answers(model, MEANS, source=floats(2, 3), target=floats(2, 3))
        assert model.describe()["fallback"] is None
        for target in ((2, 5), (2, 3), (1, 4), (2, 1)):
            assert_answers(model, MEANS, source=floats(2, 3), target=floats(*target))
        assert model.describe()["fallback"] == {"sizes": ["batch", "length"], "weights": []}


def test_a_version_1_file_that_relied_on_names_stays_right(device):
    compiled = read_gem(VERSION_1)
    readers = [node for node in compiled.graph.nodes() if node.op_type == "Shape"]
    assert {node.input(0).name for node in readers} == {"source"}
    with gerund.Session(device) as session:
        session.add_graph(0, compiled)
        source = np.array([[10, 20]], np.float32)
        for target, y in (([[1, 3]], [[8, 18]]), ([[1, 2, 3, 10]], [[6, 16]])):
            outputs = session.run_graph(0, {"source": source, "target": np.float32(target)})
            assert outputs["y"].tolist() == y
            assert outputs["ones"].shape == np.shape(target)


def test_one_input_may_repeat_a_name():
    text = "g (float[n, n] x) => (y) { t = Transpose(x)  s = Shape(x)  y = Reshape(t, s) }"
    with loaded(text) as model:
        assert_answers(model, text, x=floats(2, 3))


def test_an_operator_that_needs_equal_sizes_refuses_before_anything_is_loaded():
    with loaded(MEANS) as model:
        message = refusal(model.run, {"source": floats(2, 3), "target": floats(4, 3)})
        assert "invalid_argument: Sub 'Sub_y': the shapes [2, 3] and [4, 1] do not" in message
        assert "disagree about 'batch': 'source' is [2, 3], 'target' is [4, 3]" in message
        assert model.describe()["fallback"] is None


def test_shapes_to_plan_may_differ_and_load_the_fallback_at_once():
    shapes = {"source": (1, 2), "target": (1, 7)}
    with loaded(MEANS, shapes=[shapes]) as model:
        assert model.describe()["fallback"]["sizes"] == ["length"]
        assert model.describe_plan(shapes)["segments"][0]["shapes"]["target"] == [1, 7]


def test_the_batching_proof_is_not_used_where_namesakes_differ():
    text = "g (float[b, n] x, float[b, n] z) => (y) { y = Add(x, z) }"
    with loaded(text) as model:
        model.check_batchable()
        assert model.can_batch({"x": floats(2, 3), "z": floats(2, 3)})
        assert not model.can_batch({"x": floats(2, 3), "z": floats(2, 1)})


def test_an_overflow_in_the_fallback_is_traced(device):
    inputs = {"source": floats(1, 2), "target": np.full((1, 4), 3e38, np.float32)}
    with loaded(MEANS, device) as model:
        assert explain(model, inputs, model.run(inputs)).op_name == "ReduceSum_total"


@pytest.mark.parametrize("device", DEVICES)
def test_weights_that_are_inputs_can_be_supplied(device):
    x = floats(3, 2)
    with loaded(LINEAR, device) as model:
        assert [(spec.name, spec.optional) for spec in model.inputs[1:]] == [
            ("w", True),
            ("b", True),
        ]
        for supplied in ({}, {"b": floats(2)}, {}, {"w": floats(2, 2)}, {"b": floats(2)}, {}):
            assert_answers(model, LINEAR, x=x, **supplied)
        assert "'w' (float32[2, 2]) needs size 2" in refusal(model.run, {"x": x, "w": x})


def test_until_then_they_are_constants():
    plain = LINEAR.replace(", float[2, 2] w, float[2] b) =>", ") =>")
    with loaded(LINEAR, "cpu") as listed, loaded(plain, "cpu") as unlisted:
        assert listed.describe()["kernels"] == unlisted.describe()["kernels"]
        assert [value.name for value in listed.runner.graph.inputs] == ["x"]
        listed.check_batchable()
