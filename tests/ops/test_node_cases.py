"""onnx's node tests. Only the cases that are listed as needing it may use `onnx.reference`."""

import pytest

from gerund.drivers.cpu.families import NATIVE_OP_TYPES
from gerund.errors import GerundError
from tests.ops.known_exceptions import EXCUSES, find_excuse, needs_reference
from tests.ops.node_cases import CASES, run_case, with_constant_operands


def check(name, case, device):
    excuse = find_excuse(name, device)
    if excuse is None:
        run_case(case, device, reference=needs_reference(name))
    elif excuse.refused:
        with pytest.raises(GerundError) as refusal:
            run_case(case, device)
        assert refusal.value.code == "unsupported"
    else:
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            run_case(case, device)


def native_sample():
    """For each operator with a native kernel, the case with its shortest name."""
    sample = {}
    for name in sorted(CASES, key=len):
        first, *others = CASES[name].model.graph.node
        if first.op_type in NATIVE_OP_TYPES and not others:
            sample.setdefault(first.op_type, name)
    return sorted(sample.values())


@pytest.mark.parametrize("name", CASES)
def test_on_the_emulator(name):
    check(name, CASES[name], "emulator")


@pytest.mark.parametrize("name", native_sample())
def test_sample_on_the_cpu(name):
    check(name, with_constant_operands(CASES[name]), "cpu")


@pytest.mark.models
@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    check(name, CASES[name], "cpu")


@pytest.mark.models
@pytest.mark.parametrize("name", [name for name in CASES if "_expanded" not in name])
def test_with_constant_operands(name, device):
    check(name, with_constant_operands(CASES[name]), device)


@pytest.mark.parametrize("name", list(filter(needs_reference, CASES)))
def test_is_refused_with_the_reference_switched_off(name):
    with pytest.raises(GerundError, match="unsupported operator"):
        run_case(CASES[name], "emulator", reference=False)


def test_exceptions_are_few_and_none_is_stale(device):
    excused = [name for name in CASES if find_excuse(name, device)]
    assert len(excused) <= 0.03 * len(CASES)
    expected = {excuse for excuse in EXCUSES if device in excuse.devices}
    assert {find_excuse(name, device) for name in excused} == expected
