"""Lowers a small ONNX model and runs its one real node between guard pages."""

import numpy as np
from onnx import numpy_helper

from gerund.compiler import compile_model
from gerund.drivers.contract import DriverOptions
from gerund.drivers.cpu.driver import CpuDriver
from gerund.lower import lower
from tests.drivers.harness import machine_with, run_node
from tests.runtime.support import parse

_TYPE_NAMES = {"float32": "float"}


def make_model(body, inputs, constants=(), opset=19, symbolic=False):
    """`body` computes y, of x's type and rank, from `inputs` and `constants`."""

    def declare(name, array):
        sizes = [
            f"{name}{axis}" if name == "y" or (symbolic and axis != 1) else str(size)
            for axis, size in enumerate(array.shape)
        ]
        return f"{_TYPE_NAMES.get(array.dtype.name, array.dtype.name)}[{','.join(sizes)}] {name}"

    declared = ", ".join(declare(*item) for item in inputs.items())
    model = parse(f"g ({declared}) => ({declare('y', inputs['x'])}) {{ {body} }}", opset)
    for name, array in dict(constants).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def lowered(model, lanes=None, *, fuse=True):
    driver = CpuDriver(DriverOptions(2), machine_with(lanes))
    try:
        return lower(compile_model(model).graph, driver, fuse=fuse)
    finally:
        driver.close()


def only_node(model, lanes=None):
    (node,) = (node for node in lowered(model, lanes).nodes() if node.op_type != "Relayout")
    return node


def kernel_name(model, lanes=None):
    node, driver = only_node(model, lanes), CpuDriver(DriverOptions(2), machine_with(lanes))
    try:
        return driver.prepare([node])[node].name
    finally:
        driver.close()


def run_natively(model, inputs, lanes=None, threads=2):
    """y, and whether the guard tripped."""
    node = only_node(model, lanes)
    sources = (v and (v.producer.input(0) if v.producer else v) for v in node.inputs)
    arrays = [source and inputs.get(source.name) for source in sources]
    (y,), tripped = run_node(node, arrays, lanes=lanes, threads=threads)
    return y, tripped
