"""Inputs as people save them arrive unchanged, or are refused by name."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

from gerund.errors import GerundError
from gerund.graph.conversion import convert, from_json
from gerund.runtime.api import TensorSpec
from gerund_client.cli.inputs import InputSources
from gerund_client.cli.tensor_files import write_npz

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SPECS = [TensorSpec("x", "float32", ("batch", 3))]


def read(specs=SPECS, singles=(), bundles=(), random=False, shapes=None):
    return InputSources(singles, bundles, random, shapes or {}, 0).read(specs)


def assert_same(found, wanted):
    assert found.flags.c_contiguous
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    "saved", [X, np.asfortranarray(X), X.astype(">f4"), X.astype(">f8"), X.astype(np.int16)]
)
def test_npy_in_any_order_and_type(tmp_path, saved):
    np.save(path := tmp_path / "my input=1.npy", saved)
    assert_same(read(singles=[f"x={path}"])["x"], X)
    assert_same(read(singles=[str(path)])["x"], X)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark(tmp_path, encoding):
    (path := tmp_path / "IN.JSON").write_text('{"x":\r\n[[0, 1, 2], [3, 4.0, 5e0]]}', encoding)
    assert_same(read(bundles=[path])["x"], X)


def test_onnx_tensors_go_to_the_input_that_they_name(tmp_path):
    specs = [TensorSpec("w", "float32", None), *SPECS]
    for name, array in {"x": X, "w": -X}.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), tmp_path / f"{name}.pb")
    found = read(specs, singles=[str(tmp_path / "x.pb"), str(tmp_path / "w.pb")])
    assert_same(found["x"], X)
    assert_same(found["w"], -X)


def test_a_single_input_overrides_a_bundle(tmp_path):
    np.savez_compressed(tmp_path / "all.npz", x=X)
    np.save(tmp_path / "x.npy", -X)
    assert_same(read(singles=[f"x={tmp_path}/x.npy"], bundles=[tmp_path / "all.npz"])["x"], -X)


def test_any_name_and_bfloat16_survive_an_npz(tmp_path):
    half = np.array([1.5, -3e38, np.inf], ml_dtypes.bfloat16)
    arrays = {"file": X, "/a/../b:0": -X, "c": X + 1, "c.npy": X + 2, "é": X[0, 1], "half": half}
    write_npz(path := tmp_path / "out.npz", arrays)
    with np.load(path) as saved:
        assert saved.files == list(arrays)
        assert_same(saved["/a/../b:0"], -X)
        assert_same(saved["half"], half.astype(np.float32))
    found = read([TensorSpec(n, a.dtype.name, None) for n, a in arrays.items()], bundles=[path])
    for name, array in arrays.items():
        assert_same(found[name], array)


def test_bfloat16_as_numpy_saves_it(tmp_path):
    np.save(path := tmp_path / "x.npy", half := X.astype(ml_dtypes.bfloat16))
    assert_same(read([TensorSpec("x", "bfloat16", None)], singles=[str(path)])["x"], half)


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    payload = np.array([LeavesATrace(tmp_path / "trace")])
    np.save(tmp_path / "a.npy", payload)
    np.savez(tmp_path / "b.npz", x=payload)
    (tmp_path / "c.npy").write_bytes(pickle.dumps(payload))
    for name in ("a.npy", "b.npz", "c.npy"):
        with pytest.raises(GerundError, match=rf"{name} is not a \.npy or \.npz file of numbers"):
            read(bundles=[tmp_path / name])
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.npy", b"", "a.npy is not a"),
        ("a.npy", b"\x93NUMPY\x01\x00\x76\x00{'descr'", "a.npy is not a"),
        ("a.npz", b"PK\x03\x04 cut short", "a.npz is not a"),
        ("a.pb", b"\xff\xff", "a.pb is not an ONNX tensor"),
        ("a.json", b'{"x": [1,', "a.json is not JSON.*line 1"),
        ("a.json", b"[" * 100_000, "a.json is not JSON"),
        ("a.json", b'{"x": [1], "x": [2]}', "'x' appears twice"),
        ("a.json", b'{"x": [[1, 2], [3]]}', "'x' has rows of unequal length"),
        ("a.json", b'{"x": [[1, null]]}', r"'x' must be float32.*null at \[0, 1\]; write .*NaN"),
        ("a.csv", b"1,2\n", "a.csv is not a .npy or .npz file.*must be JSON"),
        ("a.json", b'{"X": [1]}', r"no input 'X'; it takes 'x' \(float32 \[batch, 3\]\)"),
        ("a.json", b"{}", "no value for 'x'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_are_named(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GerundError, match=complaint):
        read(bundles=[tmp_path / name])


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([0.1, np.nan, -np.inf], "float64", "float32"),
        ([0.1, 65504], "float64", "float16"),
        ([0.1], "float64", "bfloat16"),
        ([0.5, np.nan], "float32", "float16"),
        ([-128, 127], "int64", "int8"),
        ([2**63 - 1], "uint64", "int64"),
        ([3, -7], "float64", "int64"),
        ([0, 1], "int64", "bool"),
        ([True, False], "bool", "int64"),
        ([-8, 7], "int64", "int4"),
    ],
)
def test_conversions_that_keep_the_value(values, source, target):
    found = convert("x", np.array(values, source), np.dtype(target))
    assert found.dtype == target
    assert found.tobytes() == np.array(values, target).tobytes()


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (1e39, "float64", "float32"),
        (70000, ">f8", "float16"),
        (0.1, "float32", "float16"),
        (2**24 + 1, "int64", "float32"),
        (2**53 + 1, "int64", "float64"),
        (2**31, "int64", "int32"),
        (-1, "int64", "uint64"),
        (2**63, "uint64", "int64"),
        (2**63, "float64", "int64"),
        (1.5, "float64", "int64"),
        (np.nan, "float32", "int32"),
        (2, "int64", "bool"),
        (8, "int64", "int4"),
    ],
)
def test_conversions_that_would_change_a_value_are_refused(value, source, target):
    with pytest.raises(GerundError, match=rf"input 'x' must be {target}.* at \[1\]"):
        convert("x", np.array([0, value], source), np.dtype(target))


def test_json_numbers_are_exact():
    int64, uint64, float32 = map(np.dtype, ("int64", "uint64", "float32"))
    assert from_json("x", [1.0, 2**53 + 1], int64).tolist() == [1, 2**53 + 1]
    assert from_json("x", [0, 2**64 - 1], uint64).tolist() == [0, 2**64 - 1]
    assert_same(from_json("x", ["NaN", "-Infinity"], float32), np.float32([np.nan, -np.inf]))
    assert_same(from_json("x", 3, int64), np.array(3))
    assert from_json("x", [[]], int64).shape == (1, 0)
    for data, dtype in [([2**63], int64), ([-1], uint64), (["1"], float32), ([0.5], int64)]:
        with pytest.raises(GerundError, match="input 'x'"):
            from_json("x", data, dtype)


def test_random_inputs_agree_with_the_given_sizes():
    specs = [
        TensorSpec("input_ids", "int64", ("batch", "sequence")),
        TensorSpec("attention_mask", "int64", ("batch", "sequence")),
        TensorSpec("pixels", "float16", ("batch", "channels", "height", 8)),
        TensorSpec("bias", "float32", (3,), optional=True),
    ]
    found = read(specs, random=True, shapes={"input_ids": (2, 5)})
    assert {name: array.shape for name, array in found.items()} == {
        "input_ids": (2, 5),
        "attention_mask": (2, 5),
        "pixels": (2, 3, 224, 8),
    }
    assert found["attention_mask"].all()
    assert found["pixels"].dtype == np.float16
