"""Every intermediate of real models, through a daemon, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from benchmarks.models import model_path, sample_inputs
from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.model import LoadedModel
from tests.daemon.harness import Daemon
from tests.debug.networks import every_value, read_step

pytestmark = pytest.mark.models


@pytest.mark.parametrize("name", ["minilm", "minilm-optimized", "resnet50", "distilgpt2"])
def test_every_intermediate_arrives_and_matches(name):
    inputs = sample_inputs(name, *((1,) if name == "resnet50" else (2, 50)))
    if "attention_mask" in inputs:
        inputs["attention_mask"][1, 30:] = 0
    model = onnx.load(model_path(name))
    wanted = every_value(model, inputs)
    dependent = set(inputs)
    for node in model.graph.node:
        dependent.update(node.output if dependent.intersection(node.input) else ())

    with Daemon() as daemon, daemon.client() as client:
        client.load(model_path(name), name)
        plain = client.infer(name, inputs)
        with client.subscribe(name, ops=["*"], data="tensor", lossless=True) as stream:
            watched = client.infer(name, inputs)
            found = {record.tensor_name: record.array for record in read_step(stream)}

    assert not watched.tripped
    assert all(watched[output].tobytes() == plain[output].tobytes() for output in plain)
    assert {key for key in dependent - set(inputs) if wanted[key].size} <= found.keys()
    # An expanded operator's inner values are not in the file.
    expanded = tuple(f"{node.name}/" for node in model.graph.node if node.domain)
    for key, array in found.items():
        if key.startswith(expanded) and key not in wanted:
            continue
        assert (array.shape, array.dtype) == (wanted[key].shape, wanted[key].dtype), key
        ours, theirs = array.astype(np.float64), wanted[key].astype(np.float64)
        # Under a mask, the huge numbers would drown any error in the others.
        masked = theirs < -1e30
        assert (ours[masked] < -1e30).all(), key
        error = np.linalg.norm(ours[~masked] - theirs[~masked])
        assert error <= 1e-4 * np.linalg.norm(theirs[~masked]), key


@pytest.mark.parametrize("optimisation", [0, 1])
def test_a_left_padded_decoder_raises_no_alarm(device, optimisation):
    inputs = sample_inputs("distilgpt2", 2, 6)
    inputs["attention_mask"][1, :3] = 0
    compiled = compile_model(model_path("distilgpt2"), optimisation=optimisation)
    with LoadedModel(compiled, LoadOptions(device)) as model:
        assert not model.run(inputs).tripped
