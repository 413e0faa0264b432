"""Models of one node, written as one line each."""

import zlib
from dataclasses import dataclass
from itertools import product

import numpy as np
from onnx import helper, numpy_helper


def floats(*shape, dtype=np.float32):
    rng = np.random.default_rng(zlib.crc32(repr(shape).encode()))
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def integers(*shape, dtype=np.int64, low=-100, high=100):
    return np.asarray(np.random.default_rng(len(shape)).integers(low, high, shape)).astype(dtype)


def i64(*values):
    return np.array(values, np.int64)


def f32(*values):
    return np.array(values, np.float32)


@dataclass
class Call:
    op_type: str
    opset: int
    inputs: tuple
    outputs: int
    domain: str
    attrs: dict

    def __str__(self):
        shapes = ("" if x is None else "x".join(map(str, x.shape)) or "()" for x in self.inputs)
        attrs = (f"{name}={value}"[:60] for name, value in self.attrs.items())
        return f"{self.op_type}-{self.opset}({', '.join([*shapes, *attrs])})"

    @property
    def feeds(self):
        return {"x0": self.inputs[0]}

    def model(self):
        """The first input is fed, and the others are constants."""
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        results = [f"y{i}" for i in range(self.outputs)]
        fed, *constants = self.inputs
        element = helper.np_dtype_to_tensor_dtype(fed.dtype)
        graph = helper.make_graph(
            [helper.make_node(self.op_type, names, results, "it", None, self.domain, **self.attrs)],
            "single",
            [helper.make_tensor_value_info("x0", element, fed.shape)],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [numpy_helper.from_array(x, n) for n, x in zip(names[1:], constants, strict=True) if n],
        )
        opsets = [helper.make_opsetid(*pair) for pair in {"": 17, self.domain: self.opset}.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def call(op_type, opset, *inputs, outputs=1, domain="", **attrs):
    arrays = tuple(None if x is None else np.asarray(x) for x in inputs)
    return Call(op_type, opset, arrays, outputs, domain, attrs)


def calls(op_type, opset, *inputs, over, **attrs):
    """A call for each combination of the attribute values in `over`."""
    return [
        call(op_type, opset, *inputs, **attrs, **dict(zip(over, values, strict=True)))
        for values in product(*over.values())
    ]
