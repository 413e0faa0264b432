"""A converted model's error by ONNX Runtime, which shares no code with the search."""

import numpy as np
import onnx
import onnxruntime


def rounding_everything(model):
    """The model with each float16 value rounded, as ONNX Runtime's CPU would not do by itself.

    It computes chains of float16 operators in float32, unless their values are outputs.
    """
    typed = onnx.shape_inference.infer_shapes(model)
    halves = (v for v in typed.graph.value_info if v.type.tensor_type.elem_type == 10)
    for value in halves:
        typed.graph.output.append(value)
    return typed


def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def error_under_onnxruntime(converted, original, requests):
    """The largest relative L2 error of an output, as it runs by default and with all rounded."""
    names = [output.name for output in original.graph.output]
    reference = _session(original)
    answers = [reference.run(names, inputs) for inputs in requests]
    errors = [
        np.linalg.norm(found - expected) / np.linalg.norm(expected)
        for session in map(_session, (converted, rounding_everything(converted)))
        for inputs, answer in zip(requests, answers, strict=True)
        for found, expected in zip(session.run(names, inputs), answer, strict=True)
    ]
    return float(np.max(errors))
