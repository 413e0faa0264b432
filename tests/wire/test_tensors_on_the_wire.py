import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gerund.errors import GerundError
from gerund.graph.dtypes import ONNX_TYPES
from gerund.wire.tensors import as_tensor, pack, unpack


@pytest.mark.parametrize("dtype", [t for t in ONNX_TYPES.values() if not t.hasobject], ids=str)
def test_every_type_and_layout_survives(dtype):
    large = (np.arange(6000) % 2 + 1).astype(dtype).reshape(3, -1)
    arrays = {"scalar": large[0, 0, ...], "empty": large[:0], "large": large, "turned": large.T}
    descriptions, buffers = pack({name: as_tensor(name, a) for name, a in arrays.items()})
    assert all(description["offset"] % 64 == 0 for description in descriptions.values())
    for name, got in unpack(descriptions, b"".join(buffers)).items():
        sent = arrays[name]
        assert (got.dtype, got.shape, got.tobytes()) == (dtype, sent.shape, sent.tobytes())


def test_strings_travel_as_a_length_and_utf_8():
    texts = [["é", ""], ["a\0", "b"]]
    descriptions, buffers = pack({"x": as_tensor("x", texts).T, "one": as_tensor("one", "\0")})
    assert descriptions["x"] == {"dtype": "str", "shape": (2, 2), "offset": 0, "size": 21}
    assert buffers[0] == b"\2\0\0\0\xc3\xa9\2\0\0\0a\0\0\0\0\0\1\0\0\0b"
    arrays = unpack(descriptions, b"".join(buffers))
    assert (arrays["x"].T.tolist(), arrays["one"].tolist()) == (texts, "\0")


@pytest.mark.parametrize(
    ("payload", "shape", "problem"),
    [
        (b"\1\0\0\0a", [2**40], "5 bytes are too few"),
        (b"\2\0\0\0a", [1], "end inside string 0"),
        (b"\3\0\0\0abc\0", [2], "end inside string 1"),
        (b"\1\0\0\0ab", [1], "take 5 bytes, not 6"),
        (b"\1\0\0\0\xff", [], "not valid UTF-8"),
        (b"\3\0\0\0\xed\xa0\x80", [1], "not valid UTF-8"),
        (b"\0\0\0\0", [1.0], "wrongly described"),
    ],
)
def test_damaged_strings_are_refused(payload, shape, problem):
    description = {"dtype": "str", "shape": shape, "offset": 0, "size": len(payload)}
    with pytest.raises(GerundError, match=problem):
        unpack({"x": description}, payload)


numbers = st.integers(-2, 70) | st.integers(-(2**63), 2**64 - 1) | st.none() | st.floats()


@settings(max_examples=200)
@example({"size": 16.0})
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "dtype": st.sampled_from(["uint8", "float32", "O", "U4", 3]),
            "shape": st.lists(numbers, max_size=3) | numbers,
            "offset": numbers,
            "size": numbers,
        },
    )
)
def test_no_description_reaches_outside_the_payload(changes):
    description = {"dtype": "float32", "shape": [4], "offset": 0, "size": 16} | changes
    try:
        array = unpack({"x": description}, memoryview(b"\1" * 64 + b"\2" * 64)[:64])["x"]
    except GerundError as error:
        assert error.code == "invalid_argument"
    else:
        assert array.nbytes == description["size"]
        assert array.tobytes() == b"\1" * array.nbytes
