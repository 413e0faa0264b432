import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest

from gerund.drivers.cpu.machine import Machine
from tests.drivers import harness
from tests.drivers.nodes import run_operator

erf = np.vectorize(math.erf)
erfc = np.vectorize(math.erfc)
TINY = np.finfo(np.float32).tiny
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1e-42, 3e38, -3e38, 1, -1], np.float32)
# Every 20,011th float32, and a dense stretch where the functions bend.
FLOATS = np.concatenate([
    np.arange(0, 2**32, 20_011).astype(np.uint32).view(np.float32),
    np.linspace(-110, 110, 100_001, dtype=np.float32),
    SPECIAL,
])  # fmt: skip


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("op_type", "exact", "ulps", "floor"),
    [
        ("Exp", np.exp, 1.5, 2e-45),
        ("Log", np.log, 1.5, 0),
        ("Tanh", np.tanh, 6, 0),
        ("Erf", erf, 7, 0),
        ("Sigmoid", sigmoid, 3, TINY),
        ("Softplus", lambda x: np.logaddexp(x, 0), 4, TINY),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x), 2, 0),
        ("Sin", np.sin, 2.5, 0),
        ("Cos", np.cos, 2.5, 0),
    ],
)
def test_error_in_units_of_the_last_place(op_type, exact, ulps, floor):
    found = run_operator(op_type, FLOATS)
    with np.errstate(all="ignore"):
        wanted = exact(FLOATS.astype(np.float64))
        rounded = wanted.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    error = np.maximum(abs(found[finite] - wanted[finite]) - floor, 0)
    assert (error / np.spacing(abs(rounded[finite]))).max() <= ulps


@pytest.mark.parametrize(
    ("approximate", "gate"),
    [
        ("none", lambda x: erfc(-x / math.sqrt(2)) / 2),
        ("tanh", lambda x: (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    ],
)
def test_gelu_is_accurate_and_vanishes_far_to_the_left(approximate, gate):
    x = FLOATS[np.isfinite(FLOATS)].astype(np.float64)
    found = run_operator("Gelu", x.astype(np.float32), approximate=approximate)
    assert (abs(found - x * gate(x)) <= 3e-7 * abs(x) + TINY).all()
    assert (found[x < -12] == 0).all()


@pytest.mark.parametrize("exponent", [0.5, -0.5, -1, 0, 2, 3, 2.5, -2])
def test_powers_follow_the_c_library(exponent):
    x, power = np.concatenate([SPECIAL, np.float32([0.3, -7, 11])]), np.float32([exponent])
    with np.errstate(all="ignore"):
        wanted = np.float_power(x, np.full(x.shape, exponent)).astype(np.float32)
    np.testing.assert_allclose(run_operator("Pow", x, power, constant=[1]), wanted, 3e-7)


@pytest.mark.parametrize("old_cpu", [False, True])
@pytest.mark.parametrize(("dtype", "number"), [(np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_half_types_convert_exactly(dtype, number, old_cpu, monkeypatch):
    host = Machine.host()
    if old_cpu and host.is_x86:
        baseline = dataclasses.replace(host, cpu="x86-64", features=("sse2",), lanes=4)
        monkeypatch.setattr(harness, "machine_with", lambda _: baseline)
    with np.errstate(all="ignore"):
        every = np.arange(2**16).astype(np.uint16).view(dtype)
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(run_operator("Cast", every, to=1), wide)
        x = np.concatenate([FLOATS, wide[1:] / 2 + wide[:-1] / 2, np.float32([65519.99, 65520])])
        found = run_operator("Cast", x, to=number).astype(np.float32)
        np.testing.assert_array_equal(found, x.astype(dtype).astype(np.float32))
