"""`precision="bf16"` rounds the factors of products and convolutions, and nothing else."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from gerund import Session
from gerund.drivers.cpu.machine import Machine
from gerund.errors import GerundError
from gerund.wire.models import ModelOptions
from tests.cli.gectl import gectl
from tests.daemon.harness import Daemon
from tests.drivers import harness
from tests.drivers.pair_dot import provide_bfloat16
from tests.lower.lowering import assert_close, model_of, normal, reference, run_native


@pytest.fixture
def bfloat16(monkeypatch):
    """Single nodes run in bfloat16, between pages that trap."""
    provide_bfloat16(monkeypatch)
    options = harness.DriverOptions
    monkeypatch.setattr(harness, "DriverOptions", lambda *a: options(*a, precision="bf16"))


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


def check(body, x, w, bias, lanes):
    """Against ONNX Runtime in float32, on factors that are rounded beforehand."""
    run = run_native(model_of(body, {"x": x}, {"w": w, "b": bias}), {"x": x}, lanes)
    exact = model_of(body, {"x": x}, {"w": rounded(w), "b": bias})
    assert_close(run.outputs, reference(exact, {"x": rounded(x)}))
    assert not run.tripped


@pytest.mark.parametrize("lanes", [None, 16])
@pytest.mark.usefixtures("bfloat16")
def test_products(lanes, monkeypatch):
    provide_bfloat16(monkeypatch, lanes)
    for rows, depth, columns in [(1, 1, 2), (2, 7, 3), (11, 1601, 35), (139, 256, 270)]:
        x, w = normal(2, rows, depth), normal(depth, columns)
        check("p = MatMul(x, w) y = Add(p, b)", x, w, normal(columns), lanes)


@pytest.mark.usefixtures("bfloat16")
def test_a_transposed_product():
    body = "y = Gemm<transA=1, transB=1>(x, w, b)"
    check(body, normal(33, 5), normal(19, 33), normal(19), None)


@pytest.mark.parametrize(
    ("call", "image", "weights", "filters"),
    [
        ("Conv<strides=[2,2], pads=[3,3,3,3]>", (2, 3, 21, 19), (20, 3, 7, 7), 20),
        ("Conv", (1, 1101, 5, 5), (37, 1101, 1, 1), 37),
        ("Conv<group=2>", (1, 18, 11, 11), (14, 9, 1, 1), 14),
        ("Conv<pads=[1,1,1,1]>", (1, 13, 9, 9), (70, 13, 3, 3), 70),
        ("ConvTranspose<strides=[3,3]>", (1, 7, 5, 4), (7, 9, 2, 2), 9),
    ],
)
@pytest.mark.usefixtures("bfloat16")
def test_convolutions(call, image, weights, filters):
    check(f"y = {call}(x, w, b)", normal(*image), normal(*weights), normal(filters), None)


def test_a_nan_stays_in_its_row_and_a_row_keeps_its_bits_among_others(monkeypatch):
    provide_bfloat16(monkeypatch)
    x, w = normal(1, 70, 257), normal(257, 260)
    x[0, 3, 256] = np.nan
    model = model_of("y = MatMul(x, w)", {"x": x}, {"w": w}, dims={"x": (1, "n", 257)})
    with Session(precision="bf16") as session:
        session.add_graph(0, model)
        y, alone = (session.run_graph(0, {"x": rows})["y"][0] for rows in (x, x[:, 2:3]))
    np.testing.assert_allclose(y, rounded(x[0]).astype(np.float64) @ rounded(w), atol=1e-4)
    np.testing.assert_array_equal(y[2:3], alone)


def test_without_the_instructions_it_says_so_and_runs_in_float32(tmp_path):
    device = "emulator" if Machine.host().multiplies_bfloat16 else "cpu"
    x, w = normal(3, 8), normal(8, 5)
    path = tmp_path / "dense.onnx"
    onnx.save(model_of("y = MatMul(x, w)", {"x": x}, {"w": w}), path)
    options = path, "--device", device, "--precision", "bf16"
    with Daemon() as daemon, daemon.client() as client:
        loaded = gectl("load", *options, "--socket", daemon.socket, "--json")
        assert "runs in float32" in loaded.err
        assert (loaded.json["options"]["precision"], loaded.json["precision"]) == ("bf16", "fp32")
        np.testing.assert_allclose(client.infer("dense", {"x": x})["y"], x @ w, atol=1e-5)
    assert "runs in float32" in gectl("run", *options, "--random").err
    with pytest.warns(RuntimeWarning, match="runs in float32"):
        Session(device, precision="bf16")


@pytest.mark.parametrize("make", [Session, ModelOptions])
def test_another_precision_is_refused(make):
    with pytest.raises(GerundError, match="'fp32' or 'bf16', not 'fp8'"):
        make(precision="fp8")
