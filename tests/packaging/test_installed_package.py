"""Gerund as users get it: a wheel, an install outside the checkout, and the demo."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hatchling.builders.wheel import WheelBuilder

from benchmarks.models import model_path, sample_inputs
from tests.runtime.support import run_onnxruntime

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_every_module_and_the_units(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = {re.sub(r".*\.data/data/share/gerund/", "", name) for name in archive.namelist()}
    for package in ("gerund", "daemon/gerund_daemon", "client/gerund_client", "systemd"):
        folder = ROOT / package
        files = (p for p in folder.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
        assert {str(path.relative_to(folder.parent)) for path in files} <= names


@pytest.mark.models
def test_the_demo_shows_a_layer_for_each_token_and_catches_an_overflow():
    finished = subprocess.run(
        [sys.executable, ROOT / "examples" / "demo.py"], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    tokens = re.findall(r"^ *\d+  '(.*)' .* norm", finished.stdout, re.MULTILINE)
    assert "".join(tokens).startswith("The capital of France is Paris")
    assert "".join(tokens).replace(" ", "") in "".join(finished.stdout.split())
    assert "norm/square" in finished.stdout


@pytest.mark.models
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves_minilm(tmp_path, how):
    model, inputs = model_path("minilm"), sample_inputs("minilm", 2, 9)
    tokens, out = tmp_path / "tokens.npz", tmp_path / "out.npz"
    np.savez(tokens, **inputs)
    subprocess.run(
        ["bash", Path(__file__).with_name("check_install.sh"), how, model, tokens, out],
        env=os.environ | {"PYTHON": sys.executable},
        check=True,
    )
    wanted = run_onnxruntime(model, inputs)["last_hidden_state"]
    with np.load(out) as saved:
        np.testing.assert_allclose(saved["last_hidden_state"], wanted, atol=1e-4)
