"""A real model through a real daemon, against ONNX Runtime."""

import numpy as np
import pytest

from benchmarks.models import model_path, sample_inputs
from gerund_client import AsyncClient
from tests.runtime.support import onnxruntime_session


@pytest.fixture(scope="module")
def exchanges():
    requests = [sample_inputs("minilm", *shape) for shape in ((1, 1), (1, 7), (3, 50), (8, 128))]
    requests[2]["attention_mask"][1, 20:] = requests[2]["attention_mask"][2, 3:] = 0
    peer = onnxruntime_session(model_path("minilm"))
    names = [output.name for output in peer.get_outputs()]
    return [(inputs, dict(zip(names, peer.run(names, inputs), strict=True))) for inputs in requests]


async def test_minilm_matches_onnxruntime_at_any_shape(daemon, device, exchanges):
    async with AsyncClient(daemon.socket) as client:
        await client.load(model_path("minilm"), name="minilm", device=device)
        for inputs, outputs in exchanges:
            found = await client.infer("minilm", inputs)
            assert not found.tripped
            for name, wanted in outputs.items():
                np.testing.assert_allclose(found[name], wanted, rtol=0, atol=1e-4, strict=True)
