"""MatMulNBits and GatherBlockQuantized, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from gerund.compiler import compile_model
from gerund.lower.constants import derive_constants
from tests.compiler.contrib_calls import assert_like_onnxruntime, call, named, scales, steps
from tests.compiler.support import refusal, run
from tests.runtime.support import floats

H = np.float16
ROWS = np.array([[3, 0, -1], [4, 4, -5]])


def product(bits=4, depth=40, width=6, block=16, zeros=None, *rest, dtype=np.float32, **attrs):
    blocks = -(-depth // block)
    if zeros == "packed":
        zeros = steps(width, -(-blocks * bits // 8))
    elif zeros == "floats":
        zeros = floats(width, blocks) + 7
    weights = steps(width, blocks, block * bits // 8), scales(width, blocks).astype(dtype), zeros
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": block}
    return call("MatMulNBits", floats(2, 3, depth).astype(dtype), *weights, *rest, **sizes | attrs)


def table(data, scale_shape, zeros=None, indices=ROWS, dtype=np.float32, **attrs):
    inputs = data, indices, scales(*scale_shape).astype(dtype), zeros
    return call("GatherBlockQuantized", *inputs, fed=(1,), **{"block_size": 16} | attrs)


def nibbles(*shape, dtype=ml_dtypes.int4):
    return steps(*shape).astype(np.int64).astype(dtype)


CALLS = [
    product(),
    product(4, 40, 6, 16, "packed", None, floats(6)),
    product(4, 40, 6, 16, "floats"),
    product(4, 48, 6, 16, "floats", np.arange(48, dtype=np.int32) % 3),
    product(8, zeros="packed"),
    product(2, 80, zeros="packed"),
    product(2),
    product(4, 1024, 130, 128),
    product(dtype=H),
    call(
        "MatMulNBits",
        *(floats(2, 16), steps(0, 1, 8), scales(0, 1), None, None, floats(3)),
        **{"K": 16, "N": 3, "block_size": 16},
    ),
    table(steps(5, 24), (5, 3)),
    table(steps(5, 24), (5, 3), steps(5, 2), indices=ROWS.astype(np.int32)),
    table(steps(5, 2, 40), (5, 2, 3), steps(5, 2, 3), bits=8, quantize_axis=-1),
    table(steps(5, 20), (5, 5), steps(5, 2), bits=2),
    table(steps(5, 24), (5, 3), indices=np.array([1, 5, -6, 2**40])),
    table(steps(5, 24), (5, 3), indices=np.array(2), dtype=H),
    table(nibbles(5, 40), (5, 3)),
    table(nibbles(5, 40, dtype=ml_dtypes.uint4), (5, 3)),
    table(nibbles(40, 5), (3, 5), nibbles(3, 5), gather_axis=1, quantize_axis=0),
    table(nibbles(40, 5), (3, 5), nibbles(3, 5), indices=ROWS * 7, quantize_axis=0),
    table(floats(5, 40).astype(ml_dtypes.float8_e4m3fn), (5, 3)),
    table(floats(5, 40).astype(ml_dtypes.float8_e5m2), (1, 1), block_size=0),
]


@pytest.mark.parametrize(("model", "inputs"), named(CALLS))
def test_packed_weights_give_onnxruntimes_answer(model, inputs, device):
    assert_like_onnxruntime(model, inputs, device)


def test_a_table_tied_to_a_product_stays_packed_and_is_held_once():
    weights = steps(4096, 2, 16)
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (int64[n] ids) => (float[n,4096] y) <int64[2] rows = {4096, 32}> {
          table = Reshape(weights, rows)
          x = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, scales)
          y = com.microsoft.MatMulNBits<K=64, N=4096, block_size=32>(x, weights, scales)
        }""")
    for name, array in (("weights", weights), ("scales", scales(4096, 2))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    graph = compile_model(model).graph
    derive_constants(graph)
    gather, multiply = graph.nodes()
    assert multiply.input(1).constant.nbytes == weights.nbytes
    assert np.shares_memory(gather.input(0).constant, multiply.input(1).constant)
    assert_like_onnxruntime(model, {"ids": np.array([7, 4095])}, "cpu")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (product(3), "a width of 3 bits is not supported"),
        (product(block=24), "block_size is 24, not a power of two"),
        (product(weight_prepacked=1), "weight_prepacked is not supported"),
        (product(4, 16, 6, 16, "packed", np.zeros(16, np.int32)), "g_idx with packed zero points"),
        (product(N=7), "B is [6, 3, 8], not 168 numbers"),
        (product(4, 48, 6, 16, None, np.full(48, 3, np.int32)), "index 3 is outside"),
        (table(steps(5, 24), (5, 2)), "scales is [5, 2], not [5, 3]"),
        (table(steps(5, 24), (5, 3), gather_axis=1), "uint8 data has rows of blocks"),
    ],
    ids=lambda _: "",
)
def test_weights_that_do_not_fit_are_refused(case, message):
    assert message in refusal(run, *case)
