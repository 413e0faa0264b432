import errno
import hashlib
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xxhash

import gerund
from gerund import cache
from gerund.compiler import compile_model
from gerund.format import is_gem, read_gem, write_gem
from gerund.graph import GraphBuilder
from gerund.graph.dtypes import ONNX_TYPES
from gerund.graph.text import format_graph
from tests.compiler.support import floats, refusal
from tests.format.sample import sample_model, seal, split

# Written by the first release from `sample_model`. Never regenerate it.
VERSION_1 = Path(__file__).with_name("version-1.gem")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gem"


def test_a_version_1_file_still_runs(device):
    with gerund.Session(device) as session:
        session.add_graph(0, VERSION_1)
        x = floats([1, 1], [-2, 0], [4, 4])
        first = session.run_graph(0, {"x": x})
        second = session.run_graph(0, {"x": x, "flip": np.array(False)})
    assert first["y"].tolist() == [[-4, -6, -6], [1, 2, 2], [-16, -16, -16]]
    assert second["y"].tolist() == [[4, 6, 6], [1, 2, 2], [16, 16, 16]]
    assert (first["before"].tolist(), second["before"].tolist()) == ([0, 0], [3, 5])


def test_everything_survives_a_round_trip(path):
    model = sample_model()
    checksum = write_gem(model, path)
    read = read_gem(path)
    assert (read.checksum, read.shapes, read.optimisation) == (checksum, [{"x": (2, 2)}], 1)
    assert format_graph(read.source) == format_graph(model.source)
    assert format_graph(read.graph) == format_graph(model.graph)
    assert read.graph.inputs[0].aliases == ["held"]
    assert any(node.control_inputs for node in read.graph.nodes())


def test_writing_is_deterministic_and_follows_the_manual(path):
    checksums = {write_gem(sample_model(), path) for _ in range(2)}
    assert checksums == {write_gem(read_gem(path), path)}
    header, weights = split(path.read_bytes())
    assert seal(header.SerializeToString(), weights) == path.read_bytes()


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_numbers_of_every_type_come_back_aligned_and_read_only(path, shape):
    b = GraphBuilder()
    numbers = np.arange(1, np.prod(shape) + 1).reshape(shape)
    arrays = [numbers.astype(dtype) for dtype in ONNX_TYPES.values() if not dtype.hasobject]
    for array in arrays:
        b.output(str(array.dtype), b.constant(array))
    write_gem(compile_model(b.build()), path)
    for value, array in zip(read_gem(path).graph.outputs.values(), arrays, strict=True):
        read = value.constant
        assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, shape, array.tobytes())
        assert not read.flags.writeable
        assert read.ctypes.data % 64 == 0


def test_identical_weights_are_stored_once(path):
    b, weights = GraphBuilder(), np.arange(2**18, dtype=np.float32)
    x = b.input("x", np.float32, [1])
    b.output("y", b.op("Add", x, weights))
    b.output("z", b.op("Add", x, b.op("Reshape", weights, np.array([2, -1]))))
    write_gem(compile_model(b.build()), path)
    assert path.stat().st_size < 1.01 * weights.nbytes


def test_weights_whose_hashes_collide_stay_apart(path, monkeypatch):
    monkeypatch.setattr(xxhash, "xxh3_128_digest", lambda _: b"")
    builder, weights = GraphBuilder("g"), [np.float32([1, 2]), np.float32([1, 3])]
    for name, array in zip("ab", weights, strict=True):
        builder.output(name, builder.constant(array))
    write_gem(compile_model(builder.build()), path)
    found = [value.constant for value in read_gem(path).graph.outputs.values()]
    np.testing.assert_array_equal(found, weights)


def test_reading_does_not_import_onnx():
    code = (
        "import sys, gerund.format as f; f.read_gem(sys.argv[1]); sys.exit('onnx' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, VERSION_1]).returncode == 0


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    assert refusal(write_gem, sample_model(), path).startswith("resource_exhausted: cannot write")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(path)
    assert "not a regular file" in refusal(write_gem, sample_model(), path)


def test_is_gem(path):
    assert is_gem(VERSION_1)
    assert not is_gem(path)
    assert not is_gem(__file__)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "not a .gem file"),
        (lambda content: b"PK" + content, "not a .gem file"),
        (lambda content: content[:10], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"\0", "damaged"),
        (lambda content: content[:-1] + b"\1", "checksum does not match"),
        (lambda content: content[:64] + b"\xff\xff" + content[66:], "checksum does not match"),
        (lambda content: seal(b"\xff\xff", b""), "not a protobuf message"),
    ],
)
def test_damaged_files(path, damage, message):
    path.write_bytes(damage(VERSION_1.read_bytes()))
    refused = refusal(read_gem, path)
    assert refused.startswith(f"invalid_model: {str(path)!r}")
    assert message in refused


def test_every_piece_of_a_file_is_hashed(path, monkeypatch):
    monkeypatch.setattr(cache, "_HASHED_AT_ONCE", mmap.PAGESIZE)
    header, weights = split(VERSION_1.read_bytes())
    content = seal(header.SerializeToString(), weights + bytes(3 * mmap.PAGESIZE))
    path.write_bytes(content)
    assert read_gem(path).checksum == hashlib.sha256(content[:32] + content[64:]).hexdigest()
    for position in (2 * mmap.PAGESIZE - 1, 2 * mmap.PAGESIZE, len(content) - 1):
        flipped = bytes([content[position] ^ 1])
        path.write_bytes(content[:position] + flipped + content[position + 1 :])
        assert "checksum does not match" in refusal(read_gem, path)


def test_a_newer_version_is_named_with_ours(path):
    content = VERSION_1.read_bytes()
    path.write_bytes(content[:8] + b"\7" + content[9:])
    refused = refusal(read_gem, path)
    assert refused.startswith("version_mismatch")
    assert "format version 7, and this Gerund reads up to version 2" in refused
