"""Looking inside products whose weights have a few bits."""

import ml_dtypes
import numpy as np

from tests.debug.networks import read_step
from tests.drivers.few_bit_models import Layers
from tests.lower.lowering import assert_close, normal, reference
from tests.lower.test_block_weights import product


def dumped(client, name, inputs, tensors):
    with client.subscribe(name, tensors=tensors, data="tensor") as stream:
        client.infer(name, inputs)
        arrays = {record.tensor_name: record.array for record in read_step(stream)}
    return [arrays[tensor] for tensor in tensors]


def test_both_halves_of_a_gated_layer_are_dumped_and_an_overflow_names_its_own(client, serve):
    layers, inputs = Layers(), {"x": normal(2, 64)}
    body = layers.gated(64, 32, bias=True)
    layers.constants["u_s"] *= 1e30
    name = serve("few-bits", layers.model(body, inputs))
    wanted = reference(layers.model(body, inputs, "g u y"), inputs)
    assert_close(dumped(client, name, inputs, ["g", "u", "y"]), wanted)
    assert client.infer(name, {"x": inputs["x"] * np.float32(1e15)}).tripped
    assert [group.op_name for group in client.overflows(name)] == ["MatMulNBits_u"]


def test_weights_that_stay_narrow_are_dumped_wide(client, serve):
    model, inputs = product(ml_dtypes.int4)
    wanted = reference(*product(ml_dtypes.int4, outputs="w y"))
    assert_close(dumped(client, serve("narrow-weights", model), inputs, ["w", "y"]), wanted)
