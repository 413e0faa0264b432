"""Strassen's scheme lets a row's last bits depend on its own sequence at most."""

import numpy as np
import onnx
import pytest

from gerund import Session
from gerund.drivers.cpu.kernels.matmul.microkernel import panel_width
from gerund.drivers.cpu.machine import Machine
from tests.cli.gectl import gectl
from tests.lower.lowering import model_of, normal

DEPTH = 256
# Each of two threads needs eight panels for the scheme to be chosen.
COLUMNS = max(256, 16 * panel_width(Machine.host()))
CONSTANTS = {"w": normal(DEPTH, COLUMNS), "flat": np.array([-1, DEPTH]), "n": np.array([COLUMNS])}
BODIES = {
    "plain": "y = MatMul(x, w)",
    "flattened": """rows = Shape<end=2>(x)  s = Concat<axis=0>(rows, n)
        r = Reshape(x, flat)  p = Gemm(r, w)  y = Reshape(p, s)""",
    "left flat": "r = Reshape(x, flat) y = Gemm(r, w)",
    "time first": "t = Transpose<perm=[1,0,2]>(x) p = MatMul(t, w) y = Transpose<perm=[1,0,2]>(p)",
}


def layer(form):
    dims = {"x": ("batch", "length", DEPTH)}
    return model_of(BODIES[form], {"x": normal(1, 1, DEPTH)}, CONSTANTS, dims=dims)


def feels_its_neighbour(run):
    x = normal(1, 128, DEPTH)
    changed = x.copy()
    changed[0, 1] = normal(DEPTH)
    return not np.array_equal(run(x)[0, 0], run(changed)[0, 0])


@pytest.mark.parametrize("form", BODIES)
def test_a_sequence_has_the_same_bits_alone_and_in_a_batch(form):
    with Session(threads=2) as session:
        session.add_graph(0, layer(form))
        for batch, length in [(3, 101), (3, 98), (2, 49), (9, 16), (128, 1)]:
            x = normal(batch, length, DEPTH)
            together = session.run_graph(0, {"x": x})["y"].reshape(batch, length, COLUMNS)
            np.testing.assert_allclose(together, x.astype(np.float64) @ CONSTANTS["w"], atol=2e-4)
            for i in (0, 1, batch - 1):
                alone = session.run_graph(0, {"x": x[i : i + 1]})["y"]
                np.testing.assert_array_equal(together[i], alone.reshape(length, COLUMNS))


@pytest.mark.parametrize("form", ["plain", "flattened"])
@pytest.mark.parametrize("strassen", [True, False])
def test_a_session_can_turn_it_off(form, strassen):
    with Session(threads=2, strassen=strassen) as session:
        session.add_graph(0, layer(form))
        assert feels_its_neighbour(lambda x: session.run_graph(0, {"x": x})["y"]) == strassen


@pytest.mark.parametrize(
    ("flags", "mixes"), [((), True), (("--no-strassen",), False), (("--max-batch", 4), False)]
)
def test_the_daemon_keeps_the_choice_with_the_model(daemon, client, tmp_path, flags, mixes):
    onnx.save(layer("plain"), tmp_path / "layer.onnx")
    gectl("load", tmp_path / "layer.onnx", "--threads", 2, "--socket", daemon.socket, *flags)
    gectl("unload", "layer", "--keep", "--socket", daemon.socket)
    gectl("load", "--stored", "layer", "--socket", daemon.socket)
    assert feels_its_neighbour(lambda x: client.infer("layer", {"x": x})["y"]) == mixes
    client.unload("layer")
