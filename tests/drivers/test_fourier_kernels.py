import numpy as np
import pytest

from gerund.session import Session
from tests.classical.peer import node_of, peer_session
from tests.distances import relative_l2
from tests.drivers.harness import WIDTHS, run_node
from tests.ops.single_nodes import call, floats


def native(single, lanes=None):
    (y,), tripped = run_node(node_of(single), single.inputs, lanes=lanes)
    assert not tripped
    return y


def assert_like_onnxruntime(single, lanes=None):
    (wanted,) = peer_session(single.model()).run(None, single.feeds)
    found = native(single, lanes)
    # ONNX Runtime's own error is this large where the length is not a power of two.
    assert found.shape == wanted.shape and relative_l2(found, wanted) < 1e-4


@pytest.mark.parametrize("lanes", WIDTHS)
def test_stft_at_any_vector_width(lanes):
    assert_like_onnxruntime(call("STFT", 17, floats(3, 2000, 1), 160, floats(400)), lanes)


@pytest.mark.parametrize(
    "single",
    [
        call("STFT", 17, floats(1, 512, 1), 128, floats(512), 512),
        call("STFT", 17, floats(2, 100), 7, None, 16, onesided=0),
        call("STFT", 17, floats(1, 40, 2), 3, None, 12, onesided=0),
        call("DFT", 17, floats(2, 6, 5, 1), 8, onesided=1),
        call("DFT", 17, floats(2, 3, 11, 2), 8, axis=2),
        call("DFT", 20, floats(2, 18, 3, 2), None, 1),
        call("DFT", 20, floats(9, 15, 1)),
    ],
    ids=str,
)
def test_gives_what_onnxruntime_gives(single):
    assert_like_onnxruntime(single)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 45, 61 * 6, 400, 2048])
def test_is_as_exact_as_float32_allows(length):
    x = floats(3, length, 2)
    wanted = np.fft.fft(x.astype(float).view(complex), axis=1).view(float)
    assert relative_l2(native(call("DFT", 20, x)), wanted) < 6e-8


def test_nan_trips_the_guard_and_stays_in_its_frames():
    x = floats(1, 64, 1)
    x[0, 20] = np.nan
    single = call("STFT", 17, x, 8, None, 16)
    (y,), tripped = run_node(node_of(single), single.inputs)
    assert tripped
    assert np.isnan(y).any(axis=(0, 2, 3)).nonzero()[0].tolist() == [1, 2]


def test_a_large_prime_length_is_left_to_numpy():
    single = call("DFT", 20, floats(1, 67, 2))
    with Session() as session:
        session.add_graph(0, single.model())
        found = session.run_graph(0, single.feeds)["y0"]
    assert relative_l2(found, np.fft.fft(single.inputs[0].view("F"), axis=1).view("f")) < 1e-6
