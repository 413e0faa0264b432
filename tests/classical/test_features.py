"""The operators of ai.onnx.ml that come before and after a predictor."""

import numpy as np
import pytest
from onnx import numpy_helper

from gerund.compiler import compile_model
from tests.classical.peer import assert_like_the_peer, ml, run, strings
from tests.classical.predictor_calls import TYPES
from tests.compiler.support import refusal, types
from tests.ops.single_nodes import f32, floats, i64

GAPS = f32([1, np.nan, 0], [np.nan, 0, 3])
WORDS = strings(["b", ""], ["é", "z"])


def _tensor(dtype, *items):
    return numpy_helper.from_array(np.array(items, dtype))


def _features():
    for dtype in TYPES:
        rows = np.array([[-3, 1, 2], [0, 0, 0], [-1, -2, -4]], dtype)
        yield ml("Scaler", rows, offset=[0.5, 1, 2], scale=[3.0, 4, 0.1])
        yield from (ml("Normalizer", rows, norm=norm) for norm in ("MAX", "L1", "L2"))
        yield ml("ArrayFeatureExtractor", rows, i64(2, 0, 2))
        yield ml("FeatureVectorizer", rows, rows, inputdimensions=[4, 2])
    for x in (floats(3), floats(2, 3), floats(2, 3, 3)):
        yield ml("Scaler", x, offset=[0.5], scale=[3.0])
        yield ml("Scaler", x, offset=[0.5, 1, 2], scale=[3.0, 4, 0.1])
        yield ml("Binarizer", x, threshold=0.25)
        yield ml("ArrayFeatureExtractor", x, i64([1], [0]))
    yield ml("Binarizer", floats(2, 3))
    yield ml("Normalizer", floats(4))
    yield ml("Normalizer", GAPS)
    yield ml("ArrayFeatureExtractor", WORDS, np.int64(1))
    yield ml("FeatureVectorizer", floats(2), floats(1, 3), inputdimensions=[2, 3])
    for imputed in ([7.0], [7.0, 8], [7.0, 8, 9]):
        yield ml("Imputer", GAPS, imputed_value_floats=imputed, replaced_value_float=np.nan)
        yield ml("Imputer", GAPS, imputed_value_floats=imputed)
    yield ml("Imputer", i64([1, -1], [-1, 0]), imputed_value_int64s=[7, 8], replaced_value_int64=-1)


def _categories():
    for x in (f32(1.5, 2, -1), np.float64([[2, 9]]), i64([1], [2], [5])):
        yield ml("OneHotEncoder", x, cats_int64s=[2, 1, -1, 2])
    yield ml("OneHotEncoder", WORDS, cats_strings=["é", "", "b"])
    for x in (WORDS, i64(1, 0, 7)):
        yield ml("CategoryMapper", x, cats_strings=["é", "b", "é"], cats_int64s=[0, 1, 1])
        yield ml("LabelEncoder", x, classes_strings=["é", "b"], default_int64=5, default_string="?")
    keys = {
        "keys_strings": (WORDS, ["b", "", "b"]),
        "keys_int64s": (i64(3, 1, 8), [1, 3, 1]),
        "keys_floats": (f32(0.1, np.nan, -0.0, 5), [0.1, np.nan, 0.0]),
    }
    values = {"values_strings": list("xyz"), "values_int64s": [4, 5, 6], "values_floats": [0.5] * 3}
    for opset in (2, 4):
        for key, (x, listed) in keys.items():
            for value in values.items():
                yield ml("LabelEncoder", x, opset=opset, **dict([(key, listed), value]))
    yield ml(
        "LabelEncoder", i64(1, 2), opset=2, keys_int64s=[1], values_floats=[2.0], default_float=9.0
    )
    yield ml(
        "LabelEncoder",
        WORDS,
        opset=4,
        keys_tensor=_tensor(object, "b", "z"),
        values_tensor=_tensor(np.int16, 1, 2),
        default_tensor=_tensor(np.int16, 42),
    )
    many = list(range(100))
    yield ml(
        "LabelEncoder", i64(99, 100), opset=2, keys_int64s=many, values_strings=list(map(str, many))
    )


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize("device", ["emulator", pytest.param("cpu", marks=pytest.mark.models)])
@pytest.mark.parametrize("single", [*_features(), *_categories()], ids=str)
def test_gives_what_onnxruntime_gives(single, device, optimisation):
    assert_like_the_peer(single, device, optimisation)


def test_a_scaler_becomes_operators_that_have_native_kernels():
    single = ml("Scaler", i64([1, 2]), offset=[1.0, 2])
    assert types(compile_model(single.model()).graph) == ["Cast", "Sub", "Mul"]
    assert run(single)[0].tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("single", "message"),
    [
        (ml("OneHotEncoder", WORDS, cats_strings=["b", "", "z"], zeros=0), "'é' is not one of its"),
        (ml("OneHotEncoder", WORDS, cats_int64s=[1]), "an input of str needs cats_strings"),
        (ml("ArrayFeatureExtractor", floats(2, 3), i64(7)), "index 7 is outside the range"),
        (ml("Scaler", floats(2, 3), offset=[1.0, 2]), "a row has 3 features, but needs 2"),
        (ml("Imputer", i64(1), imputed_value_floats=[1.0]), "needs imputed_value_int64s"),
        (ml("LabelEncoder", i64(1), opset=2, keys_floats=[1.0], values_int64s=[1]), "of float32"),
        (ml("ZipMap", floats(2, 3), classlabels_int64s=[0, 1]), "3 scores for 2 classes"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_what_does_not_fit_is_refused(single, message):
    assert message in refusal(run, single)
