"""Models whose results follow from arithmetic."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def tensor(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def save(path, nodes, inputs, outputs, **constants):
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path


def affine(path, factor=2):
    """y = factor * x + 1 and z = -x, over [batch, 3]."""
    return save(
        path,
        [
            helper.make_node("Identity", ["x"], ["same"], name="pass"),
            helper.make_node("Mul", ["same", "factor"], ["scaled"], name="scale"),
            helper.make_node("Add", ["scaled", "one"], ["y"], name="shift"),
            helper.make_node("Neg", ["x"], ["z"], name="negate"),
        ],
        [tensor("x", "float32", ["batch", 3])],
        [tensor("y", "float32", ["batch", 3]), tensor("z", "float32", ["batch", 3])],
        factor=np.array(factor, np.float32),
        one=np.array(1, np.float32),
    )


def echo(path, *tensors):
    """Each (input name, output name, dtype, shape) comes back as it went in."""
    return save(
        path,
        [helper.make_node("Identity", [source], [target]) for source, target, *_ in tensors],
        [tensor(source, dtype, shape) for source, _, dtype, shape in tensors],
        [tensor(target, dtype, shape) for _, target, dtype, shape in tensors],
    )
