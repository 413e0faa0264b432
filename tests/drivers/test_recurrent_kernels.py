import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.ops import evaluate
from gerund.session import Session
from tests.classical.peer import peer_session
from tests.drivers.harness import WIDTHS, run_node
from tests.drivers.nodes import make_node, sample
from tests.ops.single_nodes import call

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CONSTANTS = (1, 2, 3, 7)
BOTH = {"direction": "bidirectional"}
# Every kind of cell.
CELLS = [
    ("RNN", {}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("LSTM", {}),
]


def layer(op_type, steps=5, batch=3, size=19, depth=7, *, inputs=7, **attrs):
    """The first so many inputs, and the attributes. The first sample has all the steps."""
    directions, rows = 1 + (attrs.get("direction") == "bidirectional"), GATES[op_type] * size
    arrays = [
        sample((steps, batch, depth)),
        sample((directions, rows, depth)) / depth**0.5,
        sample((directions, rows, size), seed=1) / size**0.5,
        sample((directions, 2 * rows)),
        np.int32(steps - np.arange(batch) * 3 % steps),
        sample((directions, batch, size), seed=2),
        sample((directions, batch, size), seed=3),
        sample((directions, 3 * size)),
    ]
    states = 1 + (op_type == "LSTM")
    attrs |= {"hidden_size": size, "outputs": 1 + states}
    return arrays[: inputs if op_type == "LSTM" else min(inputs, 6)], attrs


def run(op_type, arrays, attrs, **options):
    return run_node(make_node(op_type, arrays, constant=CONSTANTS, **attrs), arrays, **options)


def check(op_type, arrays, attrs, **options):
    found, tripped = run(op_type, arrays, attrs, **options)
    single = call(op_type, 14, *arrays, **attrs)
    for ours, theirs in zip(
        found, peer_session(single.model()).run(None, single.feeds), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
    assert not tripped


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op_type", "attrs"), CELLS)
def test_gives_what_onnxruntime_gives(op_type, attrs, direction):
    for inputs in (3, 7):
        check(op_type, *layer(op_type, inputs=inputs, direction=direction, **attrs))


@pytest.mark.parametrize("lanes", WIDTHS)
def test_any_number_of_samples_at_any_vector_width(lanes):
    for batch in (1, 2, 7, 53):
        check("GRU", *layer("GRU", batch=batch, size=83, **BOTH), lanes=lanes)


@pytest.mark.parametrize(("op_type", "attrs"), CELLS)
def test_threads_that_share_each_step_give_the_same_bits(op_type, attrs):
    arrays, attrs = layer(op_type, steps=30, batch=2, size=250, **attrs)
    check(op_type, arrays, attrs, threads=3)
    alone, shared = (run(op_type, arrays, attrs, threads=threads)[0] for threads in (1, 5))
    np.testing.assert_array_equal(alone[0], shared[0])


def test_a_samples_bits_do_not_depend_on_the_others():
    (x, *weights), attrs = layer("LSTM", batch=9, size=40, inputs=4)
    together = run("LSTM", [x, *weights], attrs)[0][0]
    for count in (1, 2):
        apart = run("LSTM", [x[:, -count:], *weights], attrs)[0][0]
        np.testing.assert_array_equal(apart, together[:, :, -count:])


def test_peepholes_clip_and_coupled_gates():
    check("LSTM", *layer("LSTM", inputs=8, clip=0.7, **BOTH))
    check("LSTM", *layer("LSTM", input_forget=1))


def test_each_direction_has_its_own_parameters():
    functions = {"activations": ["HardSigmoid", "ScaledTanh", "Affine"] * 2}
    functions["activation_alpha"] = [0.3, 0.9, 0.5, 0.2, 1.1, 0.4]
    functions["activation_beta"] = [0.4, 0.6, 0.1, 0.5, 0.8, -0.2]
    check("LSTM", *layer("LSTM", **functions, **BOTH))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_batch_first_and_samples_without_steps(dtype):
    """ONNX Runtime does not have this layout, so the numpy kernel is the reference."""
    arrays, attrs = layer("GRU", **BOTH)
    arrays[0], arrays[5] = arrays[0].swapaxes(0, 1), arrays[5].swapaxes(0, 1)
    arrays = [x.astype(dtype) if x.dtype.kind == "f" else np.int32([4, 0, 5]) for x in arrays]
    tolerance = max(1e-5, float(np.finfo(dtype).eps))
    node = make_node("GRU", arrays, constant=CONSTANTS, **attrs)
    node.attrs["layout"] = 1
    for ours, theirs in zip(run_node(node, arrays)[0], evaluate(node, arrays), strict=True):
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), tolerance, tolerance)


@pytest.mark.parametrize("position", [0, 5, 6], ids=["x", "initial_h", "initial_c"])
def test_an_infinite_input_trips_the_guard_although_gates_hide_it(position):
    arrays, attrs = layer("LSTM")
    arrays[position][-1, 0, -1] = np.inf
    (history, *_), tripped = run("LSTM", arrays, attrs | {"outputs": 2})
    assert tripped and np.isfinite(history).all()


def test_a_state_that_overflows_trips_the_guard():
    arrays, attrs = layer("RNN", steps=9, activations=["Relu"])
    arrays[2] = np.abs(arrays[2]) * 1e6
    assert run("RNN", arrays, attrs)[1]


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_outside_the_sequence_is_refused(length):
    arrays, attrs = layer("LSTM")
    arrays[4][1] = length
    node = make_node("LSTM", arrays, constant=CONSTANTS, **attrs)
    with pytest.raises(GerundError, match=rf"length {length} is not within \[0, 5\]"):
        run_node(node, arrays, shapes=[value.shape for value in node.outputs])


def test_weights_that_do_not_fit_are_refused():
    arrays, attrs = layer("LSTM", inputs=4)
    single = call("LSTM", 14, *arrays[:3], arrays[3][:, :-1], **attrs)
    with Session() as session, pytest.raises(GerundError, match=r"B .*\[1, 151\]"):
        session.add_graph(0, single.model())
        session.run_graph(0, single.feeds)
