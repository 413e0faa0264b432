"""Whole models with `precision="bf16"`, against ONNX Runtime in float32."""

import numpy as np
import onnx
import pytest

from benchmarks.models import model_path, sample_inputs
from gerund import Session
from tests.drivers.pair_dot import provide_bfloat16
from tests.lower.lowering import reference

pytestmark = pytest.mark.models


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_the_error_is_that_of_bfloat16(name, monkeypatch):
    provide_bfloat16(monkeypatch)
    path, inputs = model_path(name), sample_inputs(name)
    with Session(precision="bf16") as session:
        session.add_graph(0, path)
        found = next(iter(session.run_graph(0, inputs).values()))
    wanted = reference(onnx.load(path), inputs)[0]
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    print(f"{name}: relative L2 {error:.1e}")
    assert 1e-4 < error < 0.03
