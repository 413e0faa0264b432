"""How compiling, loading and planning scale with a graph's length.

python -m benchmarks.compile_time [--device cpu] [--nodes 1000 10000]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.processor import processor
from gerund.compiler import compile_model
from gerund.format import read_gem, write_gem
from gerund.runtime.api import LoadOptions
from gerund.runtime.model import LoadedModel

WIDTH = 16
# Work for the passes, for fusion and for the planner.
LINKS = (("MatMul", "weights"), ("Add", "bias"), ("Tanh",), ("Identity",), ("Softmax",))


def chain(length: int) -> onnx.ModelProto:
    nodes = []
    for index in range(length):
        op_type, *constants = LINKS[index % len(LINKS)]
        nodes.append(helper.make_node(op_type, [f"v{index}", *constants], [f"v{index + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"v{index}", onnx.TensorProto.FLOAT, ["rows", WIDTH])
        for index in (0, length)
    )
    initializers = [
        numpy_helper.from_array(np.eye(WIDTH, dtype=np.float32), "weights"),
        numpy_helper.from_array(np.ones(WIDTH, np.float32), "bias"),
    ]
    return helper.make_model(helper.make_graph(nodes, "chain", [first], [last], initializers))


def measure(length: int, device: str, folder: Path) -> dict[str, float]:
    """CPU seconds for each stage."""
    seconds = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        began = time.process_time()
        yield
        seconds[name] = time.process_time() - began

    source, path = chain(length), folder / f"{length}.gem"
    with stage("compile"):
        compiled = compile_model(source)
    with stage("write"):
        write_gem(compiled, path)
    with stage("read"):
        compiled = read_gem(path)
    with stage("load"):
        model = LoadedModel(compiled, LoadOptions(device, threads=1))
    with model, stage("plan and run"):
        model.run({"v0": np.ones((2, WIDTH), np.float32)})
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10000])
    options = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        # Imports and kernel compilation happen once, and would flatter the longer chain.
        measure(2 * len(LINKS), options.device, Path(folder))
        for length in options.nodes:
            for name, seconds in measure(length, options.device, Path(folder)).items():
                per_node = 1e6 * seconds / length
                print(f"{length:>7} nodes  {name:<13}{seconds:7.2f} s {per_node:7.0f} µs a node")


if __name__ == "__main__":
    main()
