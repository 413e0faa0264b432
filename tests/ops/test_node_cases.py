"""onnx's node tests in other forms, and their exceptions. The files beside this run them all."""

import pytest

from gerund.drivers.cpu.families import NATIVE_OP_TYPES
from gerund.errors import GerundError
from tests.ops.known_exceptions import EXCUSES, find_excuse, needs_reference
from tests.ops.node_cases import CASES, run_case, with_constant_operands
from tests.ops.node_checks import check, names_from


def native_sample():
    """For each operator with a native kernel, the case with its shortest name."""
    sample = {}
    for name in sorted(CASES, key=len):
        first, *others = CASES[name].model.graph.node
        if first.op_type in NATIVE_OP_TYPES and not others:
            sample.setdefault(first.op_type, name)
    return sorted(sample.values())


@pytest.mark.parametrize("name", native_sample())
def test_sample_on_the_cpu(name):
    check(name, with_constant_operands(CASES[name]), "cpu")


@pytest.mark.models
@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu_with_the_optimiser(name):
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


def test_cases_that_are_listed_as_differing_still_differ():
    for name, case in CASES.items():
        excuse = find_excuse(name, "emulator")
        # A random draw may happen to be the expected one.
        if excuse and excuse.instead and not name.startswith("bernoulli"):
            with pytest.raises(AssertionError, match="Not equal to tolerance"):
                run_case(case, "emulator")


def test_every_name_starts_with_a_letter_so_that_some_file_runs_it():
    assert names_from("a", "z") == list(CASES)
