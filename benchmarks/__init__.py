"""Benchmarks of Gerund beside its peers. `python -m benchmarks` runs the main table."""

import os

# ONNX Runtime would report usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
