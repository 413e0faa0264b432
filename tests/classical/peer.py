"""Holds a model of one node to ONNX Runtime's answers."""

import numpy as np
import onnxruntime

from gerund import backend
from gerund.compiler import compile_model
from tests.ops.single_nodes import call

ML = "ai.onnx.ml"


def ml(op_type, *inputs, opset=1, **attrs):
    outputs = 2 if op_type.endswith("Classifier") else 1
    return call(op_type, opset, *inputs, outputs=outputs, domain=ML, **attrs)


def node_of(single):
    """The call's typed node. A classifier has numbers for labels."""
    return compile_model(single.model()).graph.nodes()[0]


def strings(*rows):
    return np.array(rows, object)


def peer_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same(outputs, expected, tolerance=1e-5):
    for ours, theirs in zip(outputs, expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, 10 * tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def run(single, device="emulator", optimisation=1):
    prepared = backend.prepare(single.model(), device, optimisation=optimisation, reference=False)
    try:
        return prepared.run(single.feeds)
    finally:
        prepared.close()


def assert_like_the_peer(single, device="emulator", optimisation=1):
    expected = peer_session(single.model()).run(None, single.feeds)
    # ONNX Runtime's PROBIT subtracts nearly equal float32 numbers for a share near one half.
    tolerance = 2e-4 if single.attrs.get("post_transform") in ("PROBIT", 4) else 1e-5
    assert_same(run(single, device, optimisation), expected, tolerance)
