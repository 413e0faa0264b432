"""A converted model's error by ONNX Runtime, which shares no code with the search."""

import copy

import numpy as np
import onnx
import onnxruntime


def rounding_everything(model):
    """The model with each float16 value rounded, as ONNX Runtime's CPU would not do by itself.

    It computes chains of float16 operators in float32, and a lone operator between them too. Two
    `Identity` nodes in a row make it store the value, if it does not optimise them away.
    """
    typed = onnx.shape_inference.infer_shapes(model)
    half = onnx.TensorProto.FLOAT16
    halves = {v.name for v in typed.graph.value_info if v.type.tensor_type.elem_type == half}
    nodes = []
    for node in typed.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                node.output[index] = f"{name}:made"
                nodes.append(onnx.helper.make_node("Identity", [f"{name}:made"], [f"{name}:held"]))
                nodes.append(onnx.helper.make_node("Identity", [f"{name}:held"], [name]))
    rounding = copy.deepcopy(model)
    rounding.graph.ClearField("node")
    rounding.graph.node.extend(nodes)
    return rounding


def _session(model, *, optimise=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def error_under_onnxruntime(converted, original, requests):
    """The largest relative L2 error of an output, as it runs by default and with all rounded."""
    names = [output.name for output in original.graph.output]
    reference = _session(original)
    answers = [reference.run(names, inputs) for inputs in requests]
    sessions = _session(converted), _session(rounding_everything(converted), optimise=False)
    errors = [
        np.linalg.norm(found - expected) / np.linalg.norm(expected)
        for session in sessions
        for inputs, answer in zip(requests, answers, strict=True)
        for found, expected in zip(session.run(names, inputs), answer, strict=True)
    ]
    return float(np.max(errors))
