"""Models of one call of an operator, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import pytest

from tests.compiler.support import run
from tests.distances import relative_l2
from tests.runtime.support import floats, run_onnxruntime

F = np.float32


def steps(*shape, dtype=np.uint8):
    # ONNX Runtime's AVX2 kernels saturate on signed weights that use all 8 bits.
    low, high = (0, 256) if dtype == np.uint8 else (-64, 64)
    return np.random.default_rng(shape).integers(low, high, shape, dtype)


def scales(*shape):
    return np.abs(floats(*shape)) / 50 + F(0.01)


def quantized(*shape, scale=0.031, zero=121):
    return steps(*shape), F(scale), np.uint8(zero)


def signed(*shape, scale):
    return steps(*shape, dtype=np.int8), scale, np.zeros(np.shape(scale), np.int8)


def call(
    op_type,
    *inputs,
    outputs=("y",),
    domain="com.microsoft",
    then=None,
    fed=(0,),
    version=17,
    **attrs,
):
    """A model and its inputs, which are the operands at `fed`. The others are constants."""
    arrays = {f"i{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    names = [f"i{i}" * (x is not None) for i, x in enumerate(inputs)]
    nodes = [onnx.helper.make_node(op_type, names, outputs, op_type, domain=domain, **attrs)]
    feed = {names[i]: arrays.pop(names[i]) for i in fed if i < len(names) and names[i]}
    graph = onnx.helper.make_graph(
        nodes + ([then] if then else []),
        "g",
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in (then.output if then else outputs) if name],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [onnx.helper.make_opsetid("", version), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def with_free_sizes(model):
    """The model with no input's size stated, so that only a request tells them."""
    free = onnx.ModelProto.FromString(model.SerializeToString())
    for info in free.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    return free


def named(cases):
    return [pytest.param(*case, id=case[0].graph.node[0].op_type) for case in cases]


def assert_like_onnxruntime(model, inputs, device):
    found = run(model, inputs, device)
    for name, wanted in run_onnxruntime(model, inputs).items():
        assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            assert relative_l2(found[name], wanted) < (1e-5 if wanted.dtype == F else 2e-3), name
        elif wanted.itemsize > 1:
            np.testing.assert_array_equal(found[name], wanted)
        else:
            # A value halfway between two steps may be rounded to either.
            errors = np.abs(found[name].astype(int) - wanted)
            assert errors.max() <= 1
            assert errors.mean() < 0.03
