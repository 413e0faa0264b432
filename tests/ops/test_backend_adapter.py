import numpy as np
import onnx
import pytest
from onnx import helper

from gerund import backend
from gerund.errors import GerundError
from tests.ops.single_nodes import f32

MODEL = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["" : 17]>
g (float[2] w, float[2] x) => (float[2] total, float[2] product) <float[2] w = {2, 3}> {
  total = Add(x, w)
  product = Mul(x, w)
}
""")


@pytest.mark.parametrize("inputs", [f32(1, 2), [f32(1, 2)], {"x": f32(1, 2)}])
def test_inputs_and_outputs_go_by_position_or_name(inputs):
    outputs = backend.run_model(MODEL, inputs)
    assert outputs[0].tolist() == [3, 5]
    assert outputs["product"].tolist() == [2, 6]


def test_a_wrong_number_of_inputs_is_explained():
    with pytest.raises(GerundError, match=r"got 2 inputs, but the model takes \['x'\]"):
        backend.run_model(MODEL, [f32(1, 2)] * 2, "emulator")


def test_runs_a_lone_node_at_an_opset():
    node = helper.make_node("Softmax", ["x"], ["y"], axis=0)
    x = np.zeros((2, 2), np.float32)
    assert backend.run_node(node, [x], "emulator").y.max() == 0.5
    assert backend.run_node(node, [x], "emulator", opset_version=11).y.max() == 0.25


def test_devices_are_named_as_onnx_names_them():
    assert all(map(backend.supports_device, ["CPU", "CPU:0", "emulator"]))
    assert not backend.supports_device("CUDA")
