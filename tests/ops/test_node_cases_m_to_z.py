"""One of the parts of onnx's node tests. They are apart so that xdist can spread them."""

import pytest

from tests.ops.node_checks import check_on_emulator_and_cpu, names_from


@pytest.mark.parametrize("name", names_from("m", "z"))
def test_node_case(name, monkeypatch):
    check_on_emulator_and_cpu(name, monkeypatch)
