"""Builds small models, lowers them, and runs the result natively node by node."""

from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from gerund.compiler import compile_model
from gerund.drivers.contract import DriverOptions
from gerund.drivers.cpu.driver import CpuDriver
from gerund.graph import Graph
from gerund.lower import lower
from gerund.lower.planned import planned_nodes
from gerund.ops import evaluate, evaluate_graph, find_operator
from tests.drivers.harness import run_node


class Everything:
    channels_last = False

    def supports(self, node):
        return True


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def model_of(body, inputs, constants=None, outputs="y", opset=17, dims=None):
    """`body` is ONNX's text for nodes. `dims` may give an input's shape with named sizes."""
    text = f'<ir_version: 10, opset_import: ["" : {opset}]> model () => () {{ {body} }}'
    model = onnx.parser.parse_model(text)
    for name, array in inputs.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = (dims or {}).get(name, array.shape)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, shape))
    for name, value in (constants or {}).items():
        array = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return model


def lowered(model, target=None, optimisation=1):
    graph = compile_model(model, optimisation=optimisation).graph
    return lower(graph, target or Everything(), fuse=optimisation > 0)


def tasks(graph):
    """The nodes that cost a task."""
    planned = planned_nodes(graph)
    operators = {node: find_operator(node) for node in graph.nodes() if node not in planned}
    return [node for node, operator in operators.items() if not (operator and operator.view)]


def task_types(graph):
    return [node.op_type for node in tasks(graph)]


def reference(model, inputs):
    """ONNX Runtime's outputs, without its own fusions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def emulated(graph, inputs):
    return evaluate_graph(graph, [inputs[value.name] for value in graph.inputs])


class Native(NamedTuple):
    outputs: list
    tripped: bool
    graph: Graph


def run_native(model, inputs, lanes=None, optimisation=1):
    """Every task must have a native kernel, which runs between pages that trap."""
    driver = CpuDriver(DriverOptions(threads=1))
    graph = lowered(model, driver, optimisation)
    driver.close()
    arrays, tripped, native = {v: inputs[v.name] for v in graph.inputs}, False, tasks(graph)
    for node in graph.nodes():
        given = [value and arrays.get(value, value.constant) for value in node.inputs]
        if node in native:
            results, noted = run_node(node, given, lanes=lanes)
            tripped |= noted
        else:
            results = evaluate(node, given)
        arrays.update(zip(node.outputs, results, strict=True))
    return Native([arrays[value] for value in graph.outputs.values()], tripped, graph)


def assert_close(found, wanted, tolerance=1e-5):
    """Relative to the largest expected magnitude, since sums cancel."""
    for a, b in zip(found, wanted, strict=True):
        assert a.shape == b.shape
        bound = tolerance * np.abs(b.astype(np.float64)).max()
        np.testing.assert_allclose(a.astype(np.float64), b.astype(np.float64), rtol=0, atol=bound)


def check_native(model, inputs, lanes=None, optimisation=1, tolerance=1e-5):
    """Compare with ONNX Runtime, expect no alarm, and return the lowered graph."""
    run = run_native(model, inputs, lanes, optimisation)
    assert_close(run.outputs, reference(model, inputs), tolerance)
    assert not run.tripped
    return run.graph
