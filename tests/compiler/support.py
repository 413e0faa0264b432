import numpy as np
import onnx
import onnxruntime
import pytest

import gerund
from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.ops import evaluate_graph


def parse(text, opset=18, ir_version=8):
    imports = f'["": {opset}, "local": 1, "vendor": 1]'
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {imports}>\n{text}")


def floats(*rows):
    return np.array(rows, np.float32)


def ints(*rows):
    return np.array(rows, np.int64)


def typed(arrays, declared):
    """Nested lists as arrays of the declared types. A ZipMap's output is floats."""
    dtypes = {v.name: v.type.tensor_type.elem_type or onnx.TensorProto.FLOAT for v in declared}
    as_numpy = onnx.helper.tensor_dtype_to_np_dtype
    return {name: np.array(rows, as_numpy(dtypes[name])) for name, rows in arrays.items()}


def types(graph):
    return [node.op_type for node in graph.nodes()]


def node_named(graph, name):
    return next(node for node in graph.nodes() if node.name == name)


def after_pass(source, name):
    """The graph as the first run of the named pass left it."""
    graphs = {}
    compile_model(source, on_pass=lambda report, g: graphs.setdefault(report.name, g.copy()))
    return graphs[name]


def run(model, inputs, device="emulator", optimisation=1):
    with gerund.Session(device) as session:
        session.add_graph(0, model, optimisation=optimisation)
        return session.run_graph(0, inputs)


def assert_matches_onnxruntime(model, *feeds):
    """Both graphs of the compiled model give ONNX Runtime's unoptimised answers."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    peer = onnxruntime.InferenceSession(model.SerializeToString(), options)
    compiled = compile_model(model)
    for feed in feeds:
        for graph in (compiled.source, compiled.graph):
            results = evaluate_graph(graph, [feed[value.name] for value in graph.inputs])
            for result, expected in zip(results, peer.run(None, feed), strict=True):
                np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, strict=True)
    return compiled


def refusal(action, *arguments, **options):
    """The error that the call raises, as "code: message"."""
    with pytest.raises(GerundError) as caught:
        action(*arguments, **options)
    return f"{caught.value.code}: {caught.value}"
