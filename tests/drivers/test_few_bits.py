"""The native kernels for weights of a few bits."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.dsl import shuffle
from gerund.drivers.cpu.jit import write_tile
from gerund.drivers.cpu.kernels.few_bits import sums
from gerund.drivers.cpu.kernels.few_bits.panels import Panels
from gerund.drivers.cpu.kernels.few_bits.product import MultiplyPanels
from gerund.drivers.cpu.kernels.few_bits.sums import ByteSums
from gerund.drivers.cpu.kernels.matmul.integer_dots import Dot, byte_dot
from gerund.drivers.cpu.parts.row_operands import RowExpression
from gerund.graph.dtypes import BFLOAT16, FLOAT32
from gerund.runtime.api import LoadOptions
from gerund.runtime.model import LoadedModel
from tests.compiler.contrib_calls import steps
from tests.drivers.few_bit_models import Layers
from tests.drivers.harness import run_node
from tests.drivers.test_cpu_targets import TARGETS
from tests.lower.lowering import (
    assert_close,
    check_native,
    emulated,
    lowered,
    normal,
    reference,
    run_native,
    task_types,
    tasks,
)
from tests.ops.test_block_quantization import nibbles, table

# Enough for widened tiles on every machine, and then one tile of each lower height.
ROWS = 39


def plain(layers, depth, width, rows=ROWS, bias=False):
    inputs = {"x": normal(rows, depth, dtype=layers.dtype)}
    return layers.model(layers.product("y", "x", depth, width, bias), inputs), inputs


@pytest.mark.parametrize(
    ("layers", "depth", "lanes"),
    [
        (Layers(), 1056, None),
        (Layers(block=16, zeros="packed"), 40, 4),
        (Layers(block=128, zeros="packed"), 200, None),
        (Layers(8, 64), 128, None),
        (Layers(8, 16, zeros="packed"), 48, 16),
        (Layers(level=0), 300, None),
        (Layers(8, 16, level=0, zeros="packed"), 21, 4),
        (Layers(2, 16, level=0), 80, 16),
        (Layers(zeros="floats", level=0), 64, None),
    ],
    ids=lambda _: "",
)
def test_products_give_onnxruntimes_answer_and_each_row_the_same_bits_alone(layers, depth, lanes):
    model, inputs = plain(layers, depth, 37, bias=True)
    run = run_native(model, inputs, lanes)
    assert_close(run.outputs, reference(model, inputs))
    assert not run.tripped
    (node,) = tasks(run.graph)
    for rows in (slice(0, 1), slice(5, 12)):
        given = [inputs["x"][rows], *[None] * (len(node.inputs) - 1)]
        (found,), _ = run_node(
            node, given, lanes=lanes, threads=1, shapes=[run.outputs[0][rows].shape]
        )
        assert found.tobytes() == run.outputs[0][rows].tobytes()


@pytest.mark.parametrize(
    ("layers", "tolerance"),
    [(Layers(2, 512, zeros="packed"), 1e-5), (Layers(dtype=np.float16), 1e-3)],
)
def test_what_onnxruntime_rounds_otherwise_or_refuses_agrees_with_numpy(layers, tolerance):
    model, inputs = plain(layers, 600, 5)
    run = run_native(model, inputs)
    assert_close(run.outputs, emulated(run.graph, inputs), tolerance)


@pytest.mark.parametrize(("layers", "depth"), [(Layers(), 32), (Layers(8, 64), 128)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_saturate(layers, depth, sign):
    body, inputs = (
        layers.product("y", "x", depth, 3, True),
        {"x": np.full((ROWS, depth), sign * 127, "f")},
    )
    for name, number in (("y_w", 255), ("y_s", 1), ("y_b", 0)):
        layers.constants[name][...] = number
    layers.constants["y_s"][0] = 0.1
    (found,) = run_native(layers.model(body, inputs), inputs).outputs
    assert (found[:, 1:] == sign * 127 * depth * (2 ** (layers.bits - 1) - 1)).all()


def test_a_gated_layer_is_one_task_and_scales_that_fit_are_stored_in_halves():
    layers, inputs = Layers(), {"x": normal(3, 13, 64), "skip": normal(13, 21)}
    body = layers.gated(64, 21, bias=True) + " z = Add(y, skip)"
    assert tasks(lowered(layers.model(body, inputs, "z")))[0].form.scales == FLOAT32
    for name in ("g_s", "u_s"):
        layers.constants[name] = layers.constants[name].astype(ml_dtypes.bfloat16).astype("f")
    (node,) = tasks(check_native(layers.model(body, inputs, "z"), inputs))
    assert node.form.scales == BFLOAT16


@pytest.mark.parametrize("outputs", ["y u", "y g", "y a"])
def test_a_half_of_a_gated_layer_that_is_needed_elsewhere_is_stored(outputs):
    layers, inputs = Layers(), {"x": normal(2, 32)}
    model = layers.model(layers.gated(32, 8), inputs, outputs)
    graph = lowered(model)
    assert task_types(graph).count("MatMulNBits") == 2
    assert_close(emulated(graph, inputs), reference(model, inputs))


@pytest.mark.parametrize("level", [4, 0])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_number_trips_the_guard_and_spoils_only_its_row(level, bad):
    model, inputs = plain(Layers(level=level), 64, 20, 5, bias=True)
    inputs["x"][3, 37], inputs["x"][1], inputs["x"][2, :32] = bad, 0, 1e-42
    run = run_native(model, inputs)
    assert run.tripped
    assert np.isfinite(run.outputs[0]).sum(axis=1).tolist() == [20, 20, 20, 0, 20]


def test_few_plans_serve_any_number_of_rows():
    layers = Layers()
    model = layers.model(
        layers.product("y", "x", 64, 300, True), {"x": normal(1, 64)}, dims={"x": ["n", 64]}
    )
    with LoadedModel(compile_model(model), LoadOptions(threads=2)) as loaded:
        for rows in (2, 8, 3, 500, 13, 1, 0):
            inputs = {"x": normal(rows, 64)}
            found = loaded.run(inputs).outputs["y"]
            np.testing.assert_allclose(found, reference(model, inputs)[0], atol=1e-4)
        assert loaded.plan_cache()["misses"] <= 3


@dataclass(frozen=True)
class SpelledOutDot(Dot):
    """`vpdpbusd` or `sdot` as their manuals define them."""

    def emit(self, k, left, right, total):
        products = left.view(self.left).to(np.int32) * right.view(self.right).to(np.int32)
        return sum((shuffle(products, range(i, 4 * k.lanes, 4)) for i in range(4)), total)


@pytest.mark.parametrize(
    ("target", "zeros"), [("arm64", "packed"), ("arm64", None), ("avx512", None)]
)
def test_the_dot_instructions_of_other_processors_would_give_the_same_bits(
    target, zeros, monkeypatch
):
    model, inputs = plain(Layers(8, 16, zeros=zeros), 48, 37)
    (wanted,), dot = run_native(model, inputs).outputs, byte_dot(TARGETS[target][0])
    monkeypatch.setattr(
        sums, "byte_dot", lambda _: SpelledOutDot(dot.left, dot.right, dot.intrinsic)
    )
    assert run_native(model, inputs).outputs[0].tobytes() == wanted.tobytes()


@pytest.mark.parametrize(("target", "instruction"), [("arm64", "sdot"), ("avx512", "vpdpbusd")])
def test_other_processors_use_their_dot_instruction(target, instruction):
    machine, (node,) = TARGETS[target][0], tasks(lowered(plain(Layers(), 32, 8)[0]))
    method = ByteSums.on(machine, Panels(2 * machine.lanes, 8, 32, FLOAT32, None))
    spec = MultiplyPanels(method, None, RowExpression.of(node.form.epilogue, node))
    assembly = Backend(machine).assembly(write_tile(spec, machine, True))
    assert instruction in assembly
    assert "vpmaddubsw" not in assembly


@pytest.mark.parametrize(
    "case",
    [
        table(steps(5, 20), (5, 3), steps(5, 2), indices=np.array([4, 0, 5, -6, -1])),
        table(nibbles(5, 2, 21), (5, 2, 2), nibbles(5, 2, 2), quantize_axis=2),
    ],
    ids=["bytes", "nibbles"],
)
def test_rows_of_a_table_are_read_within_its_bounds(case):
    check_native(*case)
