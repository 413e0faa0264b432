"""Optimised graphs against the emulator running the same graph as it was written."""

import os
from itertools import count, islice, product
from random import Random

import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.graph import GraphBuilder
from gerund.graph.text import format_graph
from tests.compiler.patterns import PATTERNS
from tests.compiler.sketch import Sketch
from tests.compiler.support import run

EXAMPLES = int(os.environ.get("GERUND_RANDOM_GRAPHS", "6"))


def sketch(pattern, seed, only=None):
    """None if a near miss made the graph invalid."""
    s = Sketch(seed, only)
    try:
        s.output(pattern(s))
    except GerundError:
        return None
    return s


def assert_optimising_changes_nothing(s, device):
    graph = s.builder.build()
    expected = run(graph, s.feed, "emulator", optimisation=0)
    outputs = run(graph, s.feed, device, optimisation=1)
    for name, array in expected.items():
        # Sums in another order differ by a fraction of their largest terms.
        scale = np.abs(array[np.isfinite(array)].astype(float)).max(initial=1)
        tolerance = 1e-4 * scale if array.dtype.kind == "f" else 0
        message = f"{name} of {format_graph(graph)}"
        np.testing.assert_allclose(outputs[name], array, 0, tolerance, err_msg=message, strict=True)


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.__name__)
def test_optimising_changes_no_answer(pattern):
    valid = filter(None, (sketch(pattern, seed) for seed in count()))
    for s, device in product(islice(valid, EXAMPLES), ("emulator", "cpu")):
        assert_optimising_changes_nothing(s, device)


def test_each_near_miss_alone():
    """Chance meets any one of them too seldom, and mostly beside another that hides it."""
    tried = set()
    for pattern, seed in product(PATTERNS, range(12)):
        plain = sketch(pattern, seed, only=())
        if plain is None or 1 in plain.feed["x0"].shape[-2:]:
            continue
        for miss in plain.possible_misses:
            if miss not in tried and (s := sketch(pattern, seed, only=miss)):
                tried.add(miss)
                assert_optimising_changes_nothing(s, "cpu")
    assert len(tried) > 60


@pytest.mark.parametrize("seed", range(10 * EXAMPLES))
def test_variables_behave_as_in_a_python_program(seed):
    b, random = GraphBuilder(), Random(seed)
    state = {name: np.float32([[1, 2], [3, n]]) for n, name in enumerate("uv")}
    variables = {name: b.variable(name, initial) for name, initial in state.items()}
    # Each value, with its array or the name of the variable that it is.
    known = {value: name for name, value in variables.items()}
    expected = {}

    def now(value):
        return state[known[value]] if isinstance(known[value], str) else known[value]

    for step in range(12):
        x, y = (random.choice([*known, *variables.values()]) for _ in range(2))
        kind = random.choice(["Assign", "Assign", "Snapshot", "Transpose", "Flatten", "Sub", "out"])
        if kind == "Assign":
            name = random.choice("uv")
            state[name] = now(x)
            known[b.assign(variables[name], x)] = name
        elif kind == "Sub":
            known[b.op(kind, x, y)] = now(x) - now(y)
        elif kind == "out":
            b.output(f"y{step}", x)
            expected[f"y{step}"] = now(x).tolist()
        else:
            known[b.op(kind, x)] = now(x).T if kind == "Transpose" else now(x)
    for name, value in variables.items():
        b.output(name, value)
        expected[name] = state[name].tolist()
    for optimisation in (0, 1):
        outputs = run(b.build(), {}, optimisation=optimisation)
        assert {name: array.tolist() for name, array in outputs.items()} == expected
