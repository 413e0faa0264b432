"""Models of scikit-learn, LightGBM and XGBoost, as their converters write them by default."""

from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import onnx
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import load_digits, make_classification, make_friedman1
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.svm import SVC

REQUEST_ROWS = 1000
# The newest that both converters write.
_OPSET = 15


def _digits() -> tuple[np.ndarray, np.ndarray]:
    return load_digits(return_X_y=True)


def _two_classes() -> tuple[np.ndarray, np.ndarray]:
    return make_classification(10_000, 30, n_informative=20, random_state=0)


def _curve() -> tuple[np.ndarray, np.ndarray]:
    return make_friedman1(10_000, 20, noise=1, random_state=0)


_RECIPES = {
    "forest": (_digits, lambda: RandomForestClassifier(100, random_state=0)),
    "lightgbm": (_two_classes, lambda: lightgbm.LGBMClassifier(n_estimators=300, verbose=-1)),
    "xgboost": (_digits, lambda: xgboost.XGBClassifier(n_estimators=50)),
    "extra-trees": (_curve, lambda: ExtraTreesRegressor(50, random_state=0)),
    "svc": (_digits, SVC),
}


def to_onnx(estimator: Any, rows: Any) -> onnx.ModelProto:
    """`rows` show what a request's features are like."""
    if isinstance(estimator, lightgbm.LGBMModel):
        convert = onnxmltools.convert_lightgbm
    elif isinstance(estimator, xgboost.XGBModel):
        convert = onnxmltools.convert_xgboost
    else:
        return skl2onnx.to_onnx(estimator, rows[:1])
    features = [("X", FloatTensorType([None, rows.shape[1]]))]
    return convert(estimator, initial_types=features, target_opset=_OPSET)


def train(name: str, path: Path) -> None:
    data, estimator = _RECIPES[name]
    x, y = data()
    x = x.astype(np.float32)
    onnx.save(to_onnx(estimator().fit(x, y), x), path)


def request(name: str) -> dict[str, np.ndarray]:
    return {"X": _RECIPES[name][0]()[0][:REQUEST_ROWS].astype(np.float32)}
