"""Whether `gectl compare` names the operator in which a fault was planted."""

import random
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.models import model_path, sample_inputs
from benchmarks.setting import Setting
from gerund.graph import Array, Graph
from gerund.graph.dtypes import FLOAT32
from gerund.lower import mark_masks
from gerund_client.cli.app import App
from gerund_client.cli.debug.comparing import compare
from gerund_client.cli.debug.report_folder import Start
from gerund_client.cli.debug.sides import Engine

TRIALS_PER_MODEL = 10
TOLERANCE = 0.01


def fault_sites(graph: Graph) -> list[tuple[str, int]]:
    """The operators that compute floats from floats, masks aside, each with such an input."""
    mark_masks(graph)
    sites = []
    for node in graph.nodes():
        if node.output.dtype == FLOAT32 and not all(v.masked for v in node.outputs if v):
            floats = (
                index
                for index, value in enumerate(node.inputs)
                if value and value.dtype == FLOAT32 and value.constant is None
            )
            if (index := next(floats, None)) is not None:
                sites.append((node.name, index))
    return sites


def plant(source: Path, target: Path, name: str, index: int) -> None:
    """Write the model with an operator that reads one of its inputs a tenth too large."""
    model = onnx.load(source)
    position, node = next((i, n) for i, n in enumerate(model.graph.node) if n.name == name)
    model.graph.initializer.append(numpy_helper.from_array(np.array(1.1, np.float32), "factor"))
    scaling = helper.make_node("Mul", [node.input[index], "factor"], ["misread"])
    node.input[index] = "misread"
    model.graph.node.insert(position, scaling)
    onnx.save(model, target)


def _blamed(path: Path, sound: Engine, inputs: Mapping[str, Array]) -> str | None:
    with Engine(sound.app, path, "cpu", 1) as suspect:
        first = compare(suspect, sound, inputs, Start(0, {}), TOLERANCE).first
    return first.op_name if first else None


def planted_faults(_: Setting) -> Iterator[str]:
    rng, app = random.Random(0), App()
    for model in ("minilm", "resnet50"):
        path, inputs = model_path(model), sample_inputs(model, length=32)
        with Engine(app, path, "cpu", 1) as sound, tempfile.TemporaryDirectory() as folder:
            yield f"{model}, unchanged: {_blamed(path, sound, inputs) or 'passes'}"
            for name, index in rng.sample(fault_sites(sound.compiled.source), TRIALS_PER_MODEL):
                plant(path, faulty := Path(folder, "faulty.onnx"), name, index)
                found = _blamed(faulty, sound, inputs)
                yield f"{model}, {name}: {'named' if found == name else f'MISSED, for {found}'}"
