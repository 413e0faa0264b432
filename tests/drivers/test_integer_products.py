import dataclasses

import numpy as np
import pytest

from gerund.drivers.cpu.arguments import Arguments, Memory
from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.jit import write_tile
from gerund.drivers.cpu.kernels.matmul.integer_dots import choose_dot
from gerund.drivers.cpu.machine import Machine
from gerund.graph.dtypes import INT32
from tests.drivers.harness import WIDTHS
from tests.lower.lowering import check_native, model_of, normal, run_native, tasks


def integers(dtype, *shape, bound=None):
    limits = np.iinfo(dtype)
    low, high = (limits.min, limits.max) if bound is None else (-bound, bound)
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)


def assert_exact(a, b, a_zero, b_zero, lanes=None):
    inputs = {"a": a, "az": a_zero}
    model = model_of("y = MatMulInteger(a, b, az, bz)", inputs, {"b": b, "bz": b_zero})
    wanted = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)
    np.testing.assert_array_equal(run_native(model, inputs, lanes).outputs[0], wanted)


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("bound", [64, None])
def test_awkward_sizes(lanes, bound):
    for rows, depth, columns in [(1, 1, 1), (3, 6, 17), (9, 64, 70), (14, 1603, 33)]:
        a, b = integers(np.uint8, 2, rows, depth), integers(np.int8, depth, columns, bound=bound)
        assert_exact(a, b, np.array(131, np.uint8), np.int8(0), lanes)


@pytest.mark.parametrize("pair", [(64, 64), (-64, -64), (65, 64), (127, 127), (-128, -128)])
def test_extreme_values_never_saturate(pair):
    a, b = np.full((5, 64), 255, np.uint8), np.tile(np.array(pair, np.int8)[:, None], (32, 20))
    assert_exact(a, b, np.array(0, np.uint8), np.int8(0))


@pytest.mark.parametrize("left", [np.uint8, np.int8])
def test_signedness_and_zero_points(left):
    a, a_zero = integers(left, 7, 37), np.array(9, left)
    assert_exact(a, integers(np.uint8, 37, 21), a_zero, integers(np.uint8, 21))
    assert_exact(a, integers(np.int8, 37, 21, bound=50), a_zero, np.int8(-3))


@pytest.mark.parametrize("lanes", WIDTHS)
def test_dynamic_quantisation_matches_to_the_bit(lanes):
    for x in (normal(1), normal(3, 37) + 5, normal(70, 501) * 3, -np.abs(normal(33))):
        model = model_of("y, s, z = DynamicQuantizeLinear(x)", {"x": x}, outputs="y s z")
        check_native(model, {"x": x}, lanes, tolerance=0)


def test_dynamic_quantisation_notes_a_nan():
    x = normal(100)
    x[77] = np.nan
    model = model_of("y, s, z = DynamicQuantizeLinear(x)", {"x": x}, outputs="y s z")
    assert run_native(model, {"x": x}).tripped


def test_quantised_layers_merge_with_their_scaling():
    inputs, constants = {"x": normal(2, 5, 24)}, {}
    body = "q, s, z = DynamicQuantizeLinear(x) "
    for seed, n in enumerate("ab"):
        body += (
            f"i{n} = MatMulInteger(q, w{n}, z) f{n} = Cast<to=1>(i{n}) t{n} = Mul(s, s{n}) "
            f"m{n} = Mul(f{n}, t{n}) {n} = Add(c{n}, m{n}) "
        )
        constants |= {
            f"w{n}": np.roll(integers(np.int8, 24, 19, bound=64), seed),
            f"s{n}": normal(19, seed=seed) / 50,
            f"c{n}": normal(19, seed=seed + 2),
        }
    graph = check_native(model_of(body, inputs, constants, "a b"), inputs)
    assert [len(node.outputs) for node in tasks(graph)] == [3, 2]


@pytest.mark.parametrize(
    ("triple", "features", "lanes", "instruction"),
    [
        ("x86_64-linux-gnu", "avx avx2 fma f16c avx512f avx512bw avx512vnni", 16, "vpdpbusd"),
        ("x86_64-linux-gnu", "avx avx2 fma f16c avx512f avx512bw", 16, "vpmaddubsw"),
        ("x86_64-linux-gnu", "avx avx2 avxvnni", 8, "vpdpbusd"),
        ("aarch64-linux-gnu", "neon dotprod", 4, "sdot"),
    ],
)
def test_other_processors_get_their_dot_instruction(triple, features, lanes, instruction):
    machine = Machine(triple, "generic", tuple(features.split()), lanes, 32)
    dot = choose_dot(machine, [np.ones((4, 4), np.int16)])

    class InPlace(Arguments):
        memory: Memory

    @dataclasses.dataclass(frozen=True)
    class OneStep:
        def emit(self, k, a: InPlace):
            memory = a.memory.of(INT32)
            memory.store(0, dot.emit(k, *(memory.load(i * lanes, lanes) for i in range(3))))

    assert instruction in Backend(machine).assembly(write_tile(OneStep(), machine, guard=False))
