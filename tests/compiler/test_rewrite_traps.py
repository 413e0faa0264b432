import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.compiler.support import run, typed

TRAPS = tomllib.loads(Path(__file__).with_name("rewrite_traps.toml").read_text())


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize("name", TRAPS)
def test_trap(name, optimisation, device):
    model = onnx.parser.parse_model(TRAPS[name]["model"])
    for case in TRAPS[name]["runs"]:
        outputs = run(model, typed(case["inputs"], model.graph.input), device, optimisation)
        expected = typed(case["outputs"], model.graph.output)
        assert list(outputs) == list(expected)
        for key, array in expected.items():
            np.testing.assert_array_equal(outputs[key], array, TRAPS[name]["why"], strict=True)
