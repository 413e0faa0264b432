import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.compiler.support import run, typed

CASES = tomllib.loads(Path(__file__).with_name("exported_models.toml").read_text("utf-8"))


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize("name", CASES)
def test_exported_model(name, optimisation, device):
    model, why = onnx.parser.parse_model(CASES[name]["model"]), CASES[name]["why"]
    for case in CASES[name]["runs"]:
        outputs = run(model, typed(case["inputs"], model.graph.input), device, optimisation)
        expected = typed(case["outputs"], model.graph.output)
        assert list(outputs) == list(expected)
        for key, array in expected.items():
            if array.dtype.kind == "f":
                np.testing.assert_allclose(outputs[key], array, 1e-5, err_msg=why, strict=True)
            else:
                np.testing.assert_array_equal(outputs[key], array, why, strict=True)
