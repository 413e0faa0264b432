import numpy as np
import onnxruntime
import pytest

from gerund import backend
from tests.ops.peer_calls import PEER_CALLS


def peer_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


@pytest.mark.parametrize("device", ["emulator", pytest.param("cpu", marks=pytest.mark.models)])
@pytest.mark.parametrize("single", PEER_CALLS, ids=str)
def test_gives_what_onnxruntime_gives(single, device):
    model = single.model()
    outputs = backend.run_model(model, single.feeds, device)
    for ours, theirs in zip(outputs, peer_outputs(model, single.feeds), strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)
