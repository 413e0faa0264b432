import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.cuda.availability import why_no_gpu

# Compiled kernels are shared by the tests and their daemons, but kept out of the user's cache.
os.environ.setdefault("GERUND_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernels"))
# ONNX Runtime would report usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Its draws still vary with the modules that a process has imported, since it takes constants from
# them. A test that needs the same cases in every run uses `random.Random`.
settings.register_profile(
    "untimed",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("untimed")


def pytest_collection_finish():
    # A full collection over every test's cases would stall a client past a daemon's time-outs.
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(params=["emulator", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
