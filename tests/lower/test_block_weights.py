"""Weights that DequantizeLinear widens in blocks for a MatMul."""

import ml_dtypes
import numpy as np
import pytest

from tests.lower.lowering import (
    assert_close,
    check_native,
    emulated,
    lowered,
    model_of,
    normal,
    reference,
    task_types,
    tasks,
)

# Too wide for the compiler to fold.
WIDTH = 7000


def product(dtype, zeros=False, block=16, axis=0, outputs="y"):
    limits, random = ml_dtypes.iinfo(dtype), np.random.default_rng(0)
    shape = [40, WIDTH]
    shape[axis] = -(-shape[axis] // block)
    steps, points = (random.integers(limits.min, limits.max + 1, s) for s in ((40, WIDTH), shape))
    constants = {"q": steps.astype(dtype), "s": normal(*shape), "z": points.astype(dtype)}
    body = f"w = DequantizeLinear<axis={axis}, block_size={block}>(q, s{', z' * zeros})"
    inputs = {"x": normal(2, 3, 40)}
    return model_of(body + " y = MatMul(x, w)", inputs, constants, outputs, 21), inputs


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
def test_they_stay_narrow(dtype, zeros):
    model, inputs = product(dtype, zeros)
    graph = lowered(model)
    (node,) = tasks(graph)
    assert node.input(1).constant.nbytes == 48 * WIDTH * ml_dtypes.iinfo(dtype).bits // 8
    assert_close(emulated(graph, inputs), reference(model, inputs))


def test_they_run_natively():
    assert task_types(check_native(*product(ml_dtypes.int4))) == ["MatMulNBits"]


@pytest.mark.parametrize("options", [{"block": 8}, {"axis": 1}, {"outputs": "y w"}])
def test_other_arrangements_are_widened_at_load(options):
    model, inputs = product(ml_dtypes.int4, **options)
    graph = lowered(model)
    assert task_types(graph) == ["MatMul"]
    assert_close(emulated(graph, inputs), reference(model, inputs))
