"""The nine networks that come with the onnx package, given random weights."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

NAMES = (
    "bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet",
    "squeezenet", "vgg19", "zfnet512",
)  # fmt: skip


def light_network(name):
    """The model, cut off before its Softmax."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    shapes = {
        node.output[0]: constants[node.input[0]]
        for node in graph.node
        if node.op_type == "ConstantOfShape"
    }
    shapes |= {key: array.shape for key, array in constants.items() if array.dtype == np.float32}
    for key, shape in shapes.items():
        constants[key] = _random(rng, tuple(shape), *_role(nodes, key))
    if nodes[-1].op_type == "Softmax":
        graph.output[0].name = nodes.pop().input[0]
    read = {key for node in nodes for key in node.input}
    inputs = [value for value in graph.input if value.name not in constants]
    initializers = [numpy_helper.from_array(a, key) for key, a in constants.items() if key in read]
    graph = helper.make_graph(nodes, name, inputs, graph.output, initializers)
    return helper.make_model(graph, ir_version=4, opset_imports=model.opset_import)


def _role(nodes, name):
    """The type of the operator that uses a constant, and the constant's position there."""
    for node in nodes:
        if name in node.input:
            if node.op_type in ("Unsqueeze", "Reshape"):
                return _role(nodes, node.output[0])
            return node.op_type, list(node.input).index(name)
    return "", 0


def _random(rng, shape, op_type, position):
    uniform = rng.random(shape, np.float32)
    if op_type in ("Conv", "Gemm") and position == 1:
        fan_in = math.prod(shape[1:]) if op_type == "Conv" else shape[-1]
        return (2 * uniform - 1) * math.sqrt(6 / fan_in)
    is_factor = op_type == "Mul" or (op_type == "BatchNormalization" and position in (1, 4))
    return 0.5 + uniform if is_factor else 0.2 * uniform - 0.1
