"""A load uses an earlier compilation only if that is whole and of the same files."""

import os

import numpy as np
import onnx
import pytest

import gerund.compiler
from gerund.errors import GerundError
from gerund_client.content import PiecedContent
from tests.daemon.harness import Daemon

X = np.arange(400, dtype=np.float32)


def save(path, factor, **options):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> g (float[400] x) => (float[400] y) '
        "{ y = Mul(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full_like(X, factor), "w"))
    onnx.save(model, path, **options)
    return path


def change_factor(file, old, new):
    old, new = (np.float32(factor).tobytes() for factor in (old, new))
    file.write_bytes(file.read_bytes().replace(old * len(X), new * len(X)))


@pytest.fixture(scope="module")
def client():
    with Daemon() as daemon, daemon.client() as client:
        yield client


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """The sources that were compiled, with a cache of the test's own."""
    monkeypatch.setenv("GERUND_CACHE_DIR", str(tmp_path / "cache"))
    sources, compile_model = [], gerund.compiler.compile_model

    def counted(source, **options):
        sources.append(source)
        return compile_model(source, **options)

    monkeypatch.setattr(gerund.compiler, "compile_model", counted)
    return sources


def factor_served(client, path, **options):
    client.load(path, name="m", device="emulator", **options)
    return client.infer("m", {"x": X})["y"][1]


def test_only_other_options_or_a_damaged_entry_compile_again(client, compilations, tmp_path):
    path = save(tmp_path / "m.onnx", 2)
    assert (factor_served(client, path), factor_served(client, path)) == (2, 2)
    assert len(compilations) == 1
    change_factor(*(tmp_path / "cache/models").glob("[!.]*"), 2, 3)
    assert (factor_served(client, path), len(compilations)) == (2, 2)
    assert (factor_served(client, path, optimisation=0), len(compilations)) == (2, 3)


@pytest.mark.parametrize("changed", ["m.onnx", "weights"])
def test_a_file_changed_under_the_same_size_and_date(client, compilations, tmp_path, changed):
    outside = {"save_as_external_data": changed == "weights", "location": "weights"}
    path, file = save(tmp_path / "m.onnx", 2, **outside), tmp_path / changed
    assert factor_served(client, path) == 2
    before = file.stat()
    change_factor(file, 2, 5)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert factor_served(client, path) == 5
    file.unlink()
    with pytest.raises(GerundError, match=changed):
        factor_served(client, path)


def test_the_limit_can_turn_the_cache_off(client, compilations, tmp_path, monkeypatch):
    path = save(tmp_path / "m.onnx", 2)
    monkeypatch.setenv("GERUND_CACHE_BYTES", "0")
    assert factor_served(client, path) == 2
    assert not list((tmp_path / "cache/models").glob("[!.]*"))
    monkeypatch.setenv("GERUND_CACHE_BYTES", "2 GB")
    with pytest.raises(GerundError, match="GERUND_CACHE_BYTES must be a number of bytes"):
        factor_served(client, path)


def test_any_range_of_pieces_reads_as_their_concatenation():
    pieces = [b"", b"ab", b"", b"", b"c", b"defg", b""]
    content, whole = PiecedContent(list(map(memoryview, pieces))), b"".join(pieces)
    assert content.size == len(whole)
    for start in range(len(whole)):
        for end in range(start + 1, len(whole) + 1):
            assert content.read(start, end - start) == whole[start:end]
