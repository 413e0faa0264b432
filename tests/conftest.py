import os
from pathlib import Path

import pytest

# Compiled kernels are shared by the tests and their daemons, but kept out of the user's cache.
os.environ.setdefault("GERUND_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernels"))
# ONNX Runtime would report usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.fixture(params=["emulator", "cpu"])
def device(request):
    return request.param
