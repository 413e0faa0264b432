"""Real exports from PyTorch, against what the guide's hooks save."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

from tests.cli.gectl import gectl

pytestmark = pytest.mark.models

GUIDE = Path(__file__).parents[2] / "docs/debugging.md"


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_is_compared_with_its_modules(tmp_path, monkeypatch, dynamo):
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
            self.head = nn.Linear(6, 2)

        def forward(self, x):
            return self.head(self.stem(x))

    torch.manual_seed(0)
    model, inputs = Net().eval(), {"x": torch.randn(2, 3, 8, 8)}
    model.stem[1].running_var.fill_(4)
    monkeypatch.chdir(tmp_path)
    torch.onnx.export(model, (inputs["x"],), "net.onnx", input_names=["x"], dynamo=dynamo)
    hooks = re.search(r"```python\n(saved = .*?)```", GUIDE.read_text(), re.DOTALL)[1]

    def compared():
        exec(hooks, {"model": model, "inputs": inputs, "torch": torch, "np": np})
        return gectl("compare", "net.onnx", "activations.npz", "--json").json

    sound = compared()
    assert (sound["first"], len(sound["tensors"])) == (None, 3)
    # The newer exporter gives the folded convolution to the BatchNorm's module.
    assert sound["unmatched_modules"] == (["stem.0"] if dynamo else [])
    model.head.bias.data += 1
    first = compared()["first"]
    line = f"{Path(__file__).name}:{inspect.getsourcelines(Net.forward)[1] + 1}"
    assert (first["module"], first["source"]) == ("head", line if dynamo else "")
