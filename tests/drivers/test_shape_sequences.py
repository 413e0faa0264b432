"""Random models on `cpu` against the emulator, over many shapes each, between guard bytes."""

import dataclasses
import os

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.kernel import CpuLaunch
from gerund.drivers.cpu.kernels import softmax
from gerund.drivers.cpu.machine import Machine
from gerund.errors import GerundError
from gerund.graph.text import format_graph
from gerund.runtime.api import LoadOptions
from gerund.runtime.model import LoadedModel
from tests.drivers import random_layers
from tests.drivers.guard_bytes import GuardBytes
from tests.drivers.harness import WIDTHS, machine_with
from tests.drivers.random_layers import LAYERS, random_stack
from tests.runtime.support import floats, load

SWEEP = int(os.environ.get("GERUND_RANDOM_GRAPHS", "4"))

# The code that a layer must reach, or the sizes have missed one of its thresholds.
REACHED = {
    "large_dense": {"MultiplyBlocks", "MultiplyByStrassen"},
    "product_of_inputs": {"StagePanels"},
    "quantised_dense": {"FindRange", "Quantize", "MultiplyBlocks"},
    "quantised_image": {"MultiplyWindows", "WeighWindows", "PoolWindows"},
    "attention": {"AttendFew", "AttendMany"},
    "cached_attention": {"Append", "AttendCached"},
    "rotary": {"Rotate"},
    "recurrent": {"StartStates", "MultiplyInputs", "RunSteps"},
    "long_convolution": {"LineProduct"},
    "spectra": {"Transform"},
    "top_k": {"Top"},
    "predictors": {"LinearScores", "MachineScores", "WalkTrees"},
    "line_convolution": {"CopyTransposed", "WindowProduct"},
    "layer_norm": {"NormalizeRows"},
    "softmax": {"SoftmaxRows", "SoftmaxColumns"},
    "scan": {"Running", "FindExtreme"},
    "gather": {"GatherSlices", "GatherElements", "MoveSlices"},
    "pad": {"CopyRuns", "KeepTriangle"},
    "residual": {"WinogradProduct"},
    "depthwise": {"ChannelFilter"},
    "narrow": {"WindowDots"},
    "pool": {"WindowMaximum", "WindowMean", "Reduce"},
    "normalise": {"NormalizeLocally", "SumMoments", "ApplyMoments"},
    "resize": {"Resample"},
    "shuffle": {"Interleave"},
}


@pytest.fixture
def guard(monkeypatch):
    return GuardBytes(monkeypatch)


def outcome(model, feed):
    try:
        return model.run(feed).outputs
    except GerundError as error:
        return error


def assert_devices_agree(stack, guard, threads=2, requests=14):
    """Returns how often an earlier plan served."""
    graph = stack.builder.build()
    precision = 1e-4 if stack.dtype == np.float32 else 2e-2
    refused = 0
    with (
        LoadedModel(compile_model(graph, optimisation=0), LoadOptions("emulator")) as oracle,
        LoadedModel(compile_model(graph), LoadOptions("cpu", threads)) as model,
    ):
        for sizes in stack.requests(requests):
            feed, where = stack.feed(sizes), f"at {sizes} in {format_graph(graph)}"
            wanted, found = outcome(oracle, feed), outcome(model, feed)
            assert not guard.strays, f"{guard.strays[0]} {where}"
            if isinstance(wanted, GerundError):
                assert isinstance(found, GerundError), f"only the emulator says: {wanted}, {where}"
                assert found.code == wanted.code == "invalid_argument", f"{found} {where}"
                refused += 1
                continue
            assert not isinstance(found, GerundError), f"{found} {where}"
            for name, array in wanted.items():
                # Sums in another order differ by a fraction of their largest terms.
                scale = np.abs(array[np.isfinite(array)].astype(float)).max(initial=1)
                tolerance = precision * scale if array.dtype.kind == "f" else 0
                np.testing.assert_allclose(
                    found[name], array, 0, tolerance, err_msg=f"{name} {where}", strict=True
                )
        reused = model.plan_cache()["hits"]
    assert refused <= requests // 2, f"most requests were refused by {format_graph(graph)}"
    return reused


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_the_cpu_follows_the_emulator(layer, guard):
    reused = assert_devices_agree(random_stack(layer, seed=list(layer.__name__.encode())), guard)
    assert guard.ran >= REACHED.get(layer.__name__, set())
    if layer in (random_layers.large_dense, random_layers.residual):
        # Otherwise the guards have fixed the sizes, and no size program is being tested.
        assert reused >= 5


@pytest.mark.models
@pytest.mark.parametrize("seed", range(SWEEP))
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_deeper_stacks_on_other_machines(layer, seed, guard, monkeypatch):
    machine = machine_with(WIDTHS[seed % 3])
    monkeypatch.setattr(Machine, "host", lambda: machine)
    dtype = np.float16 if seed % 4 == 3 else np.float32
    stack = random_stack(layer, [seed, *layer.__name__.encode()], dtype, more=3)
    assert_devices_agree(stack, guard, threads=1 + seed // 2 % 3, requests=30)


class StrayArguments(Arguments):
    target: Memory
    offset: Integer


@dataclasses.dataclass(frozen=True)
class Stray:
    in_thread_scratch: bool

    def emit(self, k, a: StrayArguments):
        target = k.thread_scratch(np.uint8) if self.in_thread_scratch else a.target.of(np.uint8)
        target[a.offset] = 0


@pytest.mark.parametrize(
    ("node", "target", "offset", "place"),
    [
        ("first", Ref.output(), lambda size: size, "the arena"),
        ("first", Ref.output(), lambda size: -1, "the arena"),
        ("first", Ref.scratch(), lambda size: 100, "the arena"),
        ("first", Ref.input(0), lambda size: 3, "slot 0"),
        ("first", None, lambda size: 4096, "the threads' scratch memory"),
        ("y", Ref.output(), lambda size: size, "slot 1"),
        ("y", Ref.output(), lambda size: -1, "slot 1"),
    ],
)
def test_one_stray_byte_is_caught(guard, monkeypatch, node, target, offset, place):
    bind = softmax.Softmax.bind

    def bind_and_stray(self, inputs, outputs, known):
        launch = bind(self, inputs, outputs, known)
        if self._axis != {"first": 0, "y": 1}[node]:
            return launch
        size = 4 * outputs[0][0] * outputs[0][1]
        arguments = StrayArguments(target=target or Ref.null(), offset=offset(size))
        stray = self._context.compile(Stray(target is None)).phase(1, arguments)
        return CpuLaunch([*launch.phases, stray], scratch_bytes=100, thread_bytes=4096)

    monkeypatch.setattr(softmax.Softmax, "bind", bind_and_stray)
    text = """
    g (float[n, m] x) => (float[n, m] y) {
        first = Softmax<axis=0>(x)
        y = Softmax<axis=1>(first)
    }
    """
    with load(text, "cpu") as model:
        model.run({"x": floats(3, 5)})
    (stray,) = guard.strays
    assert stray.startswith("Softmax") and stray.endswith(place)


def test_a_tail_that_is_stored_as_a_whole_vector_is_caught(guard, monkeypatch):
    """Every answer is still right, so only the guard bytes can tell."""

    @dataclasses.dataclass(frozen=True)
    class CarelessRows(softmax.SoftmaxRows):
        def _row(self, k, x, y, kept, length):
            for i in k.range(0, length, k.lanes):
                y.store(i, k.zeros())
            super()._row(k, x, y, kept, length)

    monkeypatch.setattr(softmax, "SoftmaxRows", CarelessRows)
    stack = random_stack(random_layers.softmax, seed=[1], more=0)
    with pytest.raises(AssertionError, match=r"Softmax.* wrote to byte"):
        assert_devices_agree(stack, guard, threads=1)
