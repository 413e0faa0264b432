"""Concat-then-attend as one native kernel, against ONNX Runtime."""

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.drivers.cpu.machine import Machine
from gerund.runtime.kv_caches import KvCaches
from gerund.runtime.model import LoadedModel
from tests.drivers.harness import WIDTHS, machine_with
from tests.lower.lowering import assert_close, model_of, normal, reference

JOIN = """
    qt = Transpose<perm=[0,2,1,3]>(q) kt = Transpose<perm=[0,2,1,3]>(k)
    keys = Concat<axis=2>(past_k, kt) values = Concat<axis=2>(past_v, v)
    columns = Transpose<perm=[0,1,3,2]>(keys) s = MatMul(qt, columns) d = Div(s, root) """
ADDED = "t = Add(d, mask) "
MIX = "p = Softmax(t) y = MatMul(p, values)"
CLEANED = "p = Softmax(t) n = IsNaN(p) c = Where(n, zero, p) y = MatMul(c, values)"


def operands(queries=3, past=70, depth=9, features=5, dtype=np.float32):
    mask = np.zeros((2, 1, 1, past + queries), dtype)
    # As left padding does, this hides whole blocks of keys.
    mask[1, ..., : past - 1 if past else 0] = -np.inf
    return {
        "q": np.abs(normal(2, queries, 3, depth, dtype=dtype)),
        "k": normal(2, queries, 3, depth, seed=1, dtype=dtype),
        "v": normal(2, 3, queries, features, seed=2, dtype=dtype),
        "past_k": normal(2, 3, past, depth, seed=3, dtype=dtype),
        "past_v": normal(2, 3, past, features, seed=4, dtype=dtype),
        "mask": mask,
    }


def decoder_layer(body, inputs, outputs="y keys values"):
    depth, features = inputs["q"].shape[3], inputs["v"].shape[3]
    dims = {
        "q": ("qb", "q", 3, depth),
        "k": ("b", "s", 3, depth),
        "v": ("b", 3, "s", features),
        "past_k": ("b", 3, "p", depth),
        "past_v": ("b", 3, "p", features),
        "mask": ("mb", 1, 1, "t"),
    }
    numbers = {"root": 3.0, "zero": 0.0, "low": -1e4}
    constants = {name: np.array(x, inputs["q"].dtype) for name, x in numbers.items()}
    return model_of(JOIN + body, inputs, constants, outputs, dims=dims)


def kernels(loaded):
    return [node["kernel"] for node in loaded.describe()["kernels"] if node["kernel"]]


def check(loaded, model, inputs, tolerance=1e-5):
    """With spare capacity, so that no cache is dense."""
    result = loaded.run(inputs, caches=KvCaches(spare_bytes=1 << 20))
    assert_close(result.outputs.values(), reference(model, inputs), tolerance)
    assert not result.tripped


@pytest.mark.parametrize("lanes", WIDTHS)
def test_awkward_sizes(lanes, monkeypatch):
    machine = machine_with(lanes)
    monkeypatch.setattr(Machine, "host", lambda: machine)
    sizes = {"depth": 19, "features": 70}
    model = decoder_layer(ADDED + MIX, operands(**sizes))
    with LoadedModel(compile_model(model)) as loaded:
        assert kernels(loaded) == ["cached attention"]
        for queries, past in [(1, 0), (1, 63), (1, 64), (2, 129), (17, 0), (41, 30)]:
            check(loaded, model, operands(queries, past, **sizes))


def test_float16_with_a_boolean_mask():
    inputs = operands(dtype=np.float16)
    inputs["mask"] = inputs["mask"] == 0
    model = decoder_layer("t = Where(mask, d, low) " + MIX, inputs)
    with LoadedModel(compile_model(model)) as loaded:
        assert kernels(loaded) == ["cached attention"]
        check(loaded, model, inputs, 3e-3)


@pytest.fixture(scope="module")
def plain():
    model = decoder_layer(ADDED + MIX, operands())
    with LoadedModel(compile_model(model)) as loaded:
        yield loaded, model


@pytest.mark.parametrize(
    "change",
    [{"q": normal(1, 3, 3, 9)}, {"q": normal(2, 1, 3, 9)}, {"mask": normal(1, 1, 1, 1)}],
    ids=["one query for the batch", "fewer queries than new keys", "a mask of one column"],
)
def test_shapes_that_the_kernel_leaves_to_numpy_still_fill_the_cache(plain, change):
    check(*plain, operands() | change)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "past_k", "past_v"])
def test_the_guard_trips_even_behind_the_mask(plain, name, bad):
    inputs = operands()
    inputs[name][1, 0, 0, 0] = bad
    assert plain[0].run(inputs).tripped


def test_a_row_that_is_all_masked_is_a_fault_unless_the_model_cleans_it(plain):
    inputs = operands()
    inputs["mask"][1] = -np.inf
    result = plain[0].run(inputs)
    assert result.tripped and np.isnan(result.outputs["y"][1]).all()
    model = decoder_layer(ADDED + CLEANED, inputs)
    with LoadedModel(compile_model(model)) as loaded:
        assert kernels(loaded) == ["cached attention"]
        check(loaded, model, inputs)


@pytest.mark.parametrize(
    ("more", "outputs"),
    [
        (" z = Neg(keys)", "y keys values z"),
        (" z = Neg(past_v)", "y keys values z"),
        ("", "y keys"),
    ],
)
def test_a_cache_that_others_read_or_that_is_not_returned_stays_dense(more, outputs):
    model = decoder_layer(ADDED + MIX + more, operands(), outputs)
    with LoadedModel(compile_model(model)) as loaded:
        assert "attention" in kernels(loaded)
        check(loaded, model, operands())
