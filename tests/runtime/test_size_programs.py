"""Traced integers and their native interpreter, against Python's own integers."""

import math
import operator
import random

import numpy as np
import pytest

from gerund.drivers import open_driver
from gerund.drivers.contract import DriverOptions
from gerund.graph import Symbol
from gerund.graph.traced import SizeProgram, current, least, most, pick

FREE = [
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_,
    operator.or_, operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne,
    least, most, lambda a, b: pick(a < b, a + 1, b * 2), lambda a, b: -a + abs(b),
    lambda a, b: sum(divmod(a, b)),
]  # fmt: skip
GUARDED = [
    min, max, lambda a, b: a if b else 7, lambda a, b: int(a) + b, lambda a, b: math.floor(a / 3),
    lambda a, b: len({a, b}), lambda a, b: len(range(a % 5)), lambda a, b: len([0] * (a % 3)),
    lambda a, b: int(np.maximum(a % 9, 4)), lambda a, b: int(np.int64(3) * (a % 9)),
    lambda a, b: a.bit_length(), lambda a, b: len(f"{a:d}"), lambda a, b: (a % 8) << 2,
    lambda a, b: a if isinstance(a, int) else 0, lambda a, b: int((a % 9) * 1.5),
]  # fmt: skip
NUMBERS = [*range(-4, 9), 2**31, -(2**40), 2**62, 2**63 - 1, -(2**63)]


@pytest.fixture(scope="module")
def run_sizes():
    driver = open_driver("cpu", DriverOptions(threads=1))
    yield driver.run_sizes
    driver.close()


def compute(recipe, inputs):
    numbers = [*inputs, 0, 1, -1, 6]
    for function, a, b in recipe:
        numbers.append(function(numbers[a], numbers[b]))
    return numbers


def trace(recipe, inputs):
    program = SizeProgram(inputs)
    with program.recording():
        return program, compute(recipe, program.inputs)


@pytest.mark.parametrize(("functions", "fewest"), [(FREE, 2500), (FREE + GUARDED, 500)])
def test_a_program_gives_what_python_does_or_refuses(run_sizes, functions, fewest):
    rng, accepted = random.Random(0), 0
    for _ in range(400):
        recipe = [(rng.choice(functions), *rng.choices(range(6 + i), k=2)) for i in range(5)]
        first = rng.choices(NUMBERS, k=2)
        try:
            program, results = trace(recipe, first)
        except ZeroDivisionError:
            continue
        assert run_sizes(program, first)
        for _ in range(20):
            inputs = rng.choices(NUMBERS, k=2)
            if run_sizes(program, inputs):
                accepted, first = accepted + 1, inputs
            assert list(map(current, results)) == compute(recipe, first)
    assert accepted > fewest


def test_a_size_that_a_rule_leaves_open_costs_no_guard():
    program, results = trace([(lambda a, b: (a, b) == (Symbol.unknown(), b), 0, 1)], [20, 3])
    assert (results[-1], program.length) == (False, 0)


def test_a_branch_admits_the_requests_that_go_the_same_way(run_sizes):
    program, results = trace([(lambda a, b: a * b if a > 10 else 0, 0, 1)], [20, 3])
    assert run_sizes(program, [11, 5])
    assert results[-1] == 55
    assert not run_sizes(program, [10, 5])
    assert not run_sizes(program, [2**32, 2**32])
    assert f"{results[-1]}" == "55"
