"""onnx's node tests whose inputs or outputs are strings, sequences or optionals."""

import pytest

from tests.ops.node_cases import OBJECT_CASES, run_case


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize("name", OBJECT_CASES)
def test_through_the_backend(name, optimisation, device):
    run_case(OBJECT_CASES[name], device, optimisation=optimisation, reference=False)
