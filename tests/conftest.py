import os
from pathlib import Path

import pytest

from tests.cuda.availability import why_no_gpu

# Compiled kernels are shared by the tests and their daemons, but kept out of the user's cache.
os.environ.setdefault("GERUND_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernels"))
# ONNX Runtime would report usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(params=["emulator", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
