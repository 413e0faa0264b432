import mmap
import sys

import numpy as np
import pytest

from gerund.cache import DiskCache, cache_directory
from gerund.drivers.cpu import compile_farm, jit, pages
from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.kernels.movement.strided import CopyBytes
from gerund.drivers.cpu.packing import PackedConstants
from tests.drivers.harness import machine_with
from tests.runtime.support import floats, load


def compilations(directory, lanes=8):
    compiler = jit.Jit(machine_with(lanes), DiskCache(directory))
    assert (
        compiler.tile_function(CopyBytes(), True) == compiler.tile_function(CopyBytes(), True) > 0
    )
    compiler.close()
    return compiler.compiled


def test_a_second_load_writes_no_ir(tmp_path, monkeypatch):
    assert compilations(tmp_path) == 1
    monkeypatch.delattr(jit, "write_tile")
    assert compilations(tmp_path) == 0


def test_another_machine_gets_its_own_code(tmp_path):
    assert [compilations(tmp_path, lanes) for lanes in (8, 4, 8)] == [1, 1, 0]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"?" + data[100:]]
)
def test_damaged_entries_are_compiled_again(tmp_path, damage):
    compilations(tmp_path)
    for entry in tmp_path.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert [compilations(tmp_path), compilations(tmp_path)] == [1, 0]


@pytest.mark.parametrize("python", [sys.executable, "/bin/false", "/missing"])
def test_helpers_compile_the_same_code_and_may_fail(python, monkeypatch):
    machine = machine_with(8)
    source = jit.write_tile(CopyBytes(), machine, True)
    wanted = {symbol: Backend(machine).object_code(source, symbol) for symbol in "abcd"}
    here, object_code = [], Backend.object_code

    def count(backend, source, symbol):
        here.append(symbol)
        return object_code(backend, source, symbol)

    monkeypatch.setattr(Backend, "object_code", count)
    monkeypatch.setattr(compile_farm, "LINES_PER_PROCESS", 1)
    monkeypatch.setattr(sys, "executable", python)
    farm = compile_farm.CompileFarm(machine, 2)
    for symbol in "abcd":
        farm.add(symbol, source)
    # The helper gets the time to take them all.
    (feeder,) = farm._feeders
    while feeder.is_alive() and not farm._waiting.empty():
        feeder.join(0.01)
    assert farm.finish() == wanted
    assert len(here) == (0 if python.startswith(sys.prefix) else 4)


def test_an_entry_under_another_name_is_ignored(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("a", b"code")
    assert cache.get("a") == b"code"
    (tmp_path / "a").rename(tmp_path / "b")
    assert cache.get("b") is None


def test_a_cache_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert compilations(tmp_path / "file" / "cache") == 1


def test_the_cache_is_private_or_unused(tmp_path):
    folder = tmp_path / "cache"
    compilations(folder)
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    folder.chmod(0o777)
    assert compilations(folder) == 1


def test_the_cache_is_bounded(tmp_path):
    cache = DiskCache(tmp_path, limit_bytes=3500)
    for key in "abcdef":
        cache.put(key, bytes(1000))
    assert len(list(tmp_path.glob("[a-f]"))) == 3


def test_where_the_cache_lies(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("GERUND_CACHE_DIR", str(tmp_path / "own"))
    assert cache_directory("kernels") == tmp_path / "own/kernels"
    monkeypatch.delenv("GERUND_CACHE_DIR")
    assert cache_directory("kernels") == tmp_path / "xdg/gerund/kernels"


def test_packed_constants_are_shared_and_aligned():
    store, weights = PackedConstants(), np.arange(15.0).reshape(3, 5)
    first = store.get("transposed", [weights], lambda: weights.T)
    assert store.get("transposed", [weights[:]], lambda: weights.T) is first
    other = store.get("transposed", [weights[1:]], lambda: weights[1:].T)
    np.testing.assert_array_equal(first, weights.T)
    np.testing.assert_array_equal(other, weights[1:].T)
    assert pages.address_of(first) % 64 == pages.address_of(other) % 64 == 0


@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_COPY])
def test_packing_leaves_mapped_weights_readable(tmp_path, access):
    np.arange(5000).tofile(tmp_path / "weights")
    with (tmp_path / "weights").open("rb") as file:
        weights = np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.int64)[700:]
    if access == mmap.ACCESS_COPY:
        weights += 1
    packed = PackedConstants().get("plain", [weights], lambda: weights)
    np.testing.assert_array_equal(weights, packed)


def test_a_new_shape_compiles_nothing(monkeypatch):
    text = """
    g (float[n, m] x, float[k] b) => (float[p, q] y) {
        turned = Transpose(x)
        y = Add(turned, b)
    }
    """
    with load(text, "cpu") as model:
        monkeypatch.delattr(jit.Compiler, "object_code")
        for n, m, k in [(1, 1, 1), (3, 70, 3), (300, 200, 1)]:
            x, b = floats(n, m), floats(k)
            np.testing.assert_array_equal(model.run({"x": x, "b": b}).outputs["y"], x.T + b)
