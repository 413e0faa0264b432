"""A real model through a real daemon, against ONNX Runtime."""

import numpy as np

from benchmarks.models import model_path, sample_inputs
from gerund_client import AsyncClient
from tests.daemon.harness import Daemon
from tests.runtime.support import run_onnxruntime


async def test_minilm_matches_onnxruntime_at_any_shape(device):
    path = model_path("minilm")
    requests = [sample_inputs("minilm", *shape) for shape in ((1, 1), (1, 7), (3, 50), (8, 128))]
    requests[2]["attention_mask"][1, 20:] = requests[2]["attention_mask"][2, 3:] = 0
    with Daemon() as daemon:
        async with AsyncClient(daemon.socket) as client:
            await client.load(path, name="minilm", device=device)
            for inputs in requests:
                found = await client.infer("minilm", inputs)
                assert not found.tripped
                for name, wanted in run_onnxruntime(path, inputs).items():
                    np.testing.assert_allclose(found[name], wanted, rtol=0, atol=1e-4, strict=True)
