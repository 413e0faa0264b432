"""A load from the cache answers as a fresh one does, and a bad entry is never used."""

import mmap
from dataclasses import replace

import numpy as np
import onnx
import pytest

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.format import gem, write_gem
from gerund.runtime import preparation
from gerund.runtime.api import LoadOptions
from gerund.runtime.load_cache import load_gem
from gerund.runtime.snapshots import restore_snapshot, take_snapshot
from tests.compiler.support import typed
from tests.compiler.test_exported_models import CASES
from tests.drivers.random_layers import LAYERS, random_stack
from tests.runtime.support import floats

LAYERS_BY_NAME = {layer.__name__: layer for layer in LAYERS}
OPTIONS = LoadOptions(threads=1)
TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
g (float[n,8,6,6] x, bool go) => (float[n,40] y) {
    c = Conv(x, filters)
    normal = BatchNormalization(c, spread, shift, shift, spread)
    flat = Flatten(normal)
    wide = Cast<to=1>(narrow)
    product = MatMul(flat, wide)
    y = If(go) <
        then_branch = a () => (float[n,40] t) { t = MatMul(product, square) },
        else_branch = b () => (float[n,40] e) { e = Relu(product) }
    >
}
"""
X = floats(3, 8, 6, 6)


@pytest.fixture(scope="module")
def source():
    model = onnx.parser.parse_model(TEXT)
    weights = {
        "filters": floats(16, 8, 3, 3),
        "spread": np.abs(floats(16)) + 1,
        "shift": floats(16),
        "narrow": floats(256, 40).astype(np.float16),
        "square": floats(40, 40),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


@pytest.fixture
def path(source, tmp_path, monkeypatch):
    """The model's file, with a cache of models of the test's own."""
    monkeypatch.setattr("gerund.cache.cache_directory", lambda kind: tmp_path / kind)
    write_gem(compile_model(source), tmp_path / "m.gem")
    return tmp_path / "m.gem"


def entries(path):
    return list((path.parent / "models").glob("[!.]*"))


def answers(path, options=OPTIONS):
    with load_gem(path, options) as model:
        runs = [model.run({"x": X, "go": np.array(go)}) for go in (True, False)]
        return [run.outputs["y"].tobytes() for run in runs], len(model.options.preparation.packings)


def test_a_second_load_neither_decodes_lowers_nor_packs(path, monkeypatch):
    first = answers(path)
    monkeypatch.delattr(gem, "decode")
    monkeypatch.delattr(preparation, "lower")
    # Whatever is packed anew would be added to the packings.
    assert answers(path) == first and first[1] >= 4


def case_of(name):
    if name in CASES:
        model = onnx.parser.parse_model(CASES[name]["model"])
        return model, typed(CASES[name]["runs"][0]["inputs"], model.graph.input)
    stack = random_stack(LAYERS_BY_NAME[name], seed=list(name.encode()))
    return stack.builder.build(), stack.feed(next(iter(stack.requests(1))))


@pytest.mark.parametrize("name", [*CASES, *LAYERS_BY_NAME])
def test_every_kind_of_model_comes_whole_from_the_cache(path, monkeypatch, name):
    def outcome():
        with load_gem(path, LoadOptions(threads=2)) as model:
            packings = len(model.options.preparation.packings)
            try:
                return packings, {k: v.tolist() for k, v in model.run(feed).outputs.items()}
            except GerundError as error:
                return packings, error.message

    source, feed = case_of(name)
    write_gem(compile_model(source), path)
    first = outcome()
    monkeypatch.delattr(gem, "decode")
    np.testing.assert_equal(outcome(), first)


@pytest.mark.parametrize("place", [20, -100])
def test_a_damaged_entry_is_made_again(path, place):
    first = answers(path)
    (entry,) = entries(path)
    damaged = bytearray(entry.read_bytes())
    damaged[place] ^= 0x40
    entry.write_bytes(damaged)
    assert answers(path) == first
    assert entry.read_bytes() != damaged


def test_a_damaged_file_is_refused_and_leaves_no_entry(path):
    whole = path.read_bytes()
    damaged = whole[:-200] + bytes([whole[-200] ^ 1]) + whole[-199:]
    for cached in (0, 1):
        path.write_bytes(damaged)
        with pytest.raises(GerundError, match="its checksum does not match"):
            answers(path)
        assert len(entries(path)) == cached
        path.write_bytes(whole)
        answers(path)


def test_other_options_or_another_gerund_get_an_entry_of_their_own(path, monkeypatch):
    answers(path)
    answers(path, replace(OPTIONS, threads=2))
    monkeypatch.setattr("gerund.runtime.load_cache.ENGINE_DIGEST", "another")
    answers(path)
    assert len(entries(path)) == 3


def restored(root):
    file = mmap.mmap(-1, 64)
    return restore_snapshot(memoryview(b"".join(take_snapshot(root, file))), file)


def test_restored_arrays_overlap_as_they_did():
    whole = np.arange(6000.0).reshape(60, 100)
    arrays = [whole[::-2, 5:], whole.T, np.broadcast_to(whole[3], (4, 100)), np.array(1, np.int8)]
    found = restored(arrays)
    for before, after in zip(arrays, found, strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
    assert np.shares_memory(found[1], found[2]) and not np.shares_memory(found[0], found[3])


def test_a_graph_deeper_than_the_recursion_limit():
    steps = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(1500))
    text = (
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[n] v0) => (float[n] v1500) {{{steps}}}'
    )
    graph = restored(compile_model(onnx.parser.parse_model(text), optimisation=0).graph)
    assert [node.output.name for node in graph.nodes()] == [f"v{i + 1}" for i in range(1500)]
