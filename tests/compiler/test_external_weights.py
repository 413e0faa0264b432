import ml_dtypes
import numpy as np
import onnx
import pytest

from gerund.compiler import compile_model
from tests.compiler.support import floats, parse, refusal, run


def save(folder, dims=(2,), data_type=onnx.TensorProto.FLOAT, **entries):
    model = parse("g () => (float[2] y) { y = Identity(w) }", opset=21)
    tensor = model.graph.initializer.add(name="w", dims=dims, data_type=data_type)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "weights", **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("offset", [0, 3])
def test_weights_behind_a_symbolic_link(tmp_path, offset):
    (tmp_path / "blob").write_bytes(bytes(offset) + floats(4, 5).tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/weights").symlink_to("../blob")
    assert run(save(tmp_path / "snapshot", offset=offset, length=8), {})["y"].tolist() == [4, 5]


def test_weights_past_two_gigabytes_are_mapped(tmp_path):
    count = 2**29 + 2
    with (tmp_path / "weights").open("wb") as sparse_file:
        sparse_file.seek(4 * (count - 2))
        sparse_file.write(floats(4, 5).tobytes())
    weights = compile_model(save(tmp_path, dims=[count])).graph.outputs["y"].constant
    assert weights[-3:].tolist() == [0, 4, 5]
    assert run(save(tmp_path, offset=2**31), {})["y"].tolist() == [4, 5]


def test_packed_weights_are_unpacked(tmp_path):
    (tmp_path / "weights").write_bytes(bytes([0x2F, 0x03]))
    weights = compile_model(save(tmp_path, [3], onnx.TensorProto.INT4)).graph.outputs["y"].constant
    np.testing.assert_array_equal(weights, np.array([-1, 2, 3], ml_dtypes.int4), strict=True)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../weights"}, "is not inside the model's folder"),
        ({"location": "a/../../weights"}, "is not inside the model's folder"),
        ({"location": "{folder}/weights"}, "is not inside the model's folder"),
        ({"location": "absent"}, "is missing"),
        ({"location": "."}, "is missing"),
        ({"offset": 4}, "needs bytes 4 to 12 of 'weights', which has 8"),
        ({"offset": -4}, "needs bytes -4 to 4"),
        ({"offset": "many"}, "'many'"),
        ({"length": 4}, "its shape needs 8 bytes, but its length is 4"),
    ],
)
def test_bad_locations_are_refused(tmp_path, entries, message):
    (tmp_path / "weights").write_bytes(bytes(8))
    entries = {key: str(value).format(folder=tmp_path) for key, value in entries.items()}
    refused = refusal(compile_model, save(tmp_path, **entries))
    assert refused.startswith("invalid_model: tensor 'w': ")
    assert message in refused


def test_a_message_alone_cannot_find_its_weights(tmp_path):
    model = onnx.load(save(tmp_path), load_external_data=False)
    assert "pass the model's path" in refusal(compile_model, model)
