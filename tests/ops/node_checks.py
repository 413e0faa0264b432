"""Judges a node test, for the files that share them out."""

import dataclasses

import pytest

from gerund import backend
from gerund.drivers.cpu.machine import Machine
from gerund.errors import GerundError
from tests.ops.known_exceptions import find_excuse, needs_reference
from tests.ops.node_cases import CASES, run_case

_UNOPTIMISED = dataclasses.replace(Machine.host(), optimised=False)


def check(name, case, device):
    excuse = find_excuse(name, device)
    if excuse is None:
        run_case(case, device, reference=needs_reference(name))
    elif excuse.instead:
        excuse.instead(case, device)
    else:
        with pytest.raises(GerundError) as refusal:
            run_case(case, device)
        assert refusal.value.code == "unsupported"


def names_from(first, last):
    """By initial, which keeps together the cases that share kernels."""
    return [name for name in CASES if first <= name[0].lower() <= last]


def check_on_emulator_and_cpu(name, monkeypatch):
    """Without LLVM's optimiser, which takes most of the time while the kernel cache is cold."""
    monkeypatch.setattr(Machine, "host", lambda: _UNOPTIMISED)
    compile_model, case, compiled = backend.compile_model, CASES[name], []

    def compile_once(model, **options):
        if model is not case.model:
            return compile_model(model, **options)
        if not compiled:
            compiled.append(compile_model(model, **options))
        return compiled[0]

    monkeypatch.setattr(backend, "compile_model", compile_once)
    for device in ("emulator", "cpu"):
        check(name, case, device)
