"""Estimators and pipelines to export, each with the data that it is fitted to."""

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import (
    cluster,
    cross_decomposition,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    gaussian_process,
    impute,
    linear_model,
    mixture,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from xgboost import XGBClassifier, XGBRegressor

_RNG = np.random.default_rng(0)
_X, _CLASSES = make_classification(300, 8, n_informative=6, n_classes=3, random_state=0)
_X = _X.astype(np.float32)
_NAMES = np.array(["setosa", "versicolor", "ñandú"])[_CLASSES]
_LEVELS = _X @ _RNG.standard_normal(8) + _CLASSES
_GAPS = np.where(_RNG.random(_X.shape) < 0.15, np.float32("nan"), _X)
_COUNTS = np.abs(_X * 2).astype(np.int64)
_WORDS = np.array(
    [
        "the",
        "Quick",
        "brown",
        "fox",
        "jumps",
        "over",
        "a",
        "lazy",
        "dog,",
        "again",
        "and",
        "AGAIN!",
        "42",
        "x-ray",
    ]
)
_TEXTS = np.array([" ".join(_RNG.choice(_WORDS[c:], 3 + c * 2)) for c in _CLASSES], object)
_TABLE = pd.DataFrame(
    {
        "age": _GAPS[:, 0],
        "fare": _X[:, 1],
        "seats": _COUNTS[:, 2],
        "city": pd.Series(_RNG.choice(["Zürich", "東京", "Lima", ""], 300), dtype=object),
        "ticket": pd.Series(np.where(_X[:, 3] > 0, "first", "second"), dtype=object),
        "review": pd.Series(_TEXTS, dtype=object),
    }
)

DATA = {
    "classes": (_X, _CLASSES),
    "binary": (_X, _CLASSES % 2 * 5 + 2),
    "zero-one": (_X, _CLASSES % 2),
    "names": (_X, _NAMES),
    "two-names": (_X, np.where(_CLASSES, "yes", "no")),
    "levels": (_X, _LEVELS),
    "positive-levels": (_X, np.abs(_LEVELS) + 0.1),
    "two-levels": (_X, np.stack([_LEVELS, _X[:, 0] ** 2], 1)),
    "float64-levels": (_X.astype(np.float64), _LEVELS),
    "float64-classes": (_X.astype(np.float64), _CLASSES),
    "counts": (_COUNTS, _CLASSES),
    "float-counts": (_COUNTS.astype(np.float32), _CLASSES),
    "gaps": (_GAPS, _CLASSES),
    "binary-gaps": (_GAPS, _CLASSES % 2),
    "level-gaps": (_GAPS, _LEVELS),
    "words": (_RNG.choice(_WORDS, (300, 3)).astype(object), _CLASSES),
    "texts": (_TEXTS, _NAMES),
    "table": (_TABLE.drop(columns="review"), _NAMES),
    "reviews": (_TABLE.drop(columns=["age", "seats", "ticket"]), _CLASSES),
}

_FEW = {"n_estimators": 12, "random_state": 0}
_QUIET = {**_FEW, "verbose": -1, "n_jobs": 1}


def _columns(encoder):
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    return make_column_transformer((numbers, ["age", "fare"]), (encoder, ["city", "ticket"]))


# Each estimator, with the names of the data that it is tried on.
_ESTIMATORS = [
    (linear_model.LogisticRegression(), "classes binary names counts"),
    (linear_model.RidgeClassifier(), "classes binary"),
    (linear_model.SGDClassifier(loss="log_loss", random_state=0), "classes binary"),
    (linear_model.Perceptron(), "two-names"),
    (linear_model.LinearRegression(), "levels two-levels counts float64-levels"),
    (linear_model.Ridge(), "levels"),
    (linear_model.ElasticNet(), "levels"),
    (linear_model.BayesianRidge(), "levels"),
    (linear_model.HuberRegressor(), "levels"),
    (linear_model.PoissonRegressor(), "positive-levels"),
    (svm.SVC(), "classes binary names"),
    (svm.SVC(probability=True, random_state=0), "classes binary"),
    (svm.SVC(kernel="poly", coef0=1), "classes"),
    (svm.SVC(kernel="linear"), "two-names"),
    (svm.NuSVC(kernel="sigmoid"), "binary"),
    (svm.LinearSVC(), "classes binary"),
    (svm.SVR(), "levels"),
    (svm.NuSVR(kernel="poly"), "levels"),
    (svm.LinearSVR(random_state=0), "levels"),
    (svm.OneClassSVM(nu=0.2), "classes"),
    (tree.DecisionTreeClassifier(random_state=0), "classes binary names counts"),
    (tree.DecisionTreeRegressor(random_state=0), "levels two-levels"),
    (ensemble.RandomForestClassifier(**_FEW), "classes binary names two-names counts"),
    (ensemble.RandomForestRegressor(**_FEW), "levels two-levels"),
    (ensemble.ExtraTreesClassifier(max_depth=4, **_FEW), "classes binary"),
    (ensemble.GradientBoostingClassifier(**_FEW), "classes binary names"),
    (ensemble.GradientBoostingRegressor(**_FEW), "levels"),
    (ensemble.HistGradientBoostingClassifier(max_iter=10), "gaps binary-gaps"),
    (ensemble.HistGradientBoostingRegressor(max_iter=10), "level-gaps"),
    (ensemble.AdaBoostClassifier(**_FEW), "classes"),
    (ensemble.AdaBoostRegressor(**_FEW), "levels"),
    (ensemble.BaggingClassifier(n_estimators=3, random_state=0), "classes"),
    (
        ensemble.VotingClassifier(
            [("a", linear_model.LogisticRegression()), ("b", naive_bayes.GaussianNB())],
            voting="soft",
            flatten_transform=False,
        ),
        "names",
    ),
    (ensemble.StackingRegressor([("a", linear_model.Ridge()), ("b", svm.SVR())]), "levels"),
    (neighbors.KNeighborsClassifier(), "classes names"),
    (neighbors.KNeighborsRegressor(weights="distance"), "levels"),
    (naive_bayes.GaussianNB(), "classes"),
    (naive_bayes.MultinomialNB(), "counts"),
    (naive_bayes.BernoulliNB(), "two-names"),
    (neural_network.MLPClassifier([16], max_iter=50, random_state=0), "names binary"),
    (neural_network.MLPRegressor(hidden_layer_sizes=[16], max_iter=50, random_state=0), "levels"),
    (discriminant_analysis.LinearDiscriminantAnalysis(), "classes binary"),
    (gaussian_process.GaussianProcessRegressor(alpha=0.1), "float64-levels"),
    (cross_decomposition.PLSRegression(), "two-levels"),
    (CalibratedClassifierCV(svm.LinearSVC(), cv=2), "classes"),
    (multiclass.OneVsRestClassifier(linear_model.LogisticRegression()), "names"),
    (multioutput.MultiOutputRegressor(svm.SVR()), "two-levels"),
    (cluster.KMeans(3, random_state=0), "classes"),
    (mixture.GaussianMixture(3, reg_covar=0.01, random_state=0), "classes"),
    (decomposition.PCA(3), "classes"),
    (decomposition.TruncatedSVD(3), "classes"),
    (preprocessing.StandardScaler(), "classes counts"),
    (
        make_pipeline(
            preprocessing.StandardScaler(), ensemble.HistGradientBoostingRegressor(max_iter=5)
        ),
        "level-gaps",
    ),
    (preprocessing.MinMaxScaler(), "classes"),
    (preprocessing.RobustScaler(), "classes"),
    (preprocessing.Normalizer(), "classes"),
    (preprocessing.Normalizer("max"), "classes"),
    (preprocessing.Binarizer(), "classes"),
    (preprocessing.PolynomialFeatures(), "classes"),
    (preprocessing.PowerTransformer(), "classes"),
    (preprocessing.KBinsDiscretizer(encode="onehot-dense"), "classes"),
    (preprocessing.OneHotEncoder(handle_unknown="ignore"), "counts"),
    (impute.SimpleImputer(strategy="median"), "gaps"),
    (impute.KNNImputer(), "gaps"),
    (make_union(decomposition.PCA(2), feature_selection.SelectKBest(k=3)), "classes"),
    (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler(), svm.SVC()), "gaps"),
    (FeatureHasher(16, input_type="string"), "words"),
    (impute.SimpleImputer(strategy="most_frequent", missing_values="fox"), "words"),
    (decomposition.KernelPCA(2, kernel="rbf"), "classes"),
    (discriminant_analysis.QuadraticDiscriminantAnalysis(reg_param=0.1), "classes"),
    (naive_bayes.CategoricalNB(min_categories=30), "counts"),
    (CountVectorizer(ngram_range=(1, 2)), "texts"),
    (make_pipeline(TfidfVectorizer(stop_words=["the"]), naive_bayes.MultinomialNB()), "texts"),
    (make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression()), "texts"),
    (
        make_pipeline(
            _columns(preprocessing.OneHotEncoder(handle_unknown="ignore")),
            linear_model.LogisticRegression(),
        ),
        "table",
    ),
    (
        make_pipeline(
            _columns(preprocessing.OrdinalEncoder()), ensemble.RandomForestClassifier(**_FEW)
        ),
        "table",
    ),
    (
        make_pipeline(
            make_column_transformer(
                (TfidfVectorizer(), "review"),
                (preprocessing.OneHotEncoder(), ["city"]),
                remainder="passthrough",
            ),
            linear_model.LogisticRegression(),
        ),
        "reviews",
    ),
    (LGBMClassifier(**_QUIET), "classes binary names gaps binary-gaps"),
    (LGBMClassifier(objective="multiclass", num_class=2, **_QUIET), "zero-one"),
    (LGBMRegressor(**_QUIET), "levels level-gaps"),
    (LGBMRegressor(objective="poisson", **_QUIET), "positive-levels"),
    (LGBMRegressor(boosting_type="rf", subsample=0.5, subsample_freq=1, **_QUIET), "levels"),
    (LGBMClassifier(categorical_column="0,1,2", min_data_per_group=5, **_QUIET), "float-counts"),
    (XGBClassifier(n_jobs=1, **_FEW), "classes zero-one gaps binary-gaps"),
    (XGBClassifier(objective="multi:softprob", num_class=2, n_jobs=1, **_FEW), "zero-one"),
    (XGBRegressor(n_jobs=1, **_FEW), "levels level-gaps"),
    (XGBRegressor(objective="reg:logistic", n_jobs=1, **_FEW), "zero-one"),
]


def _named():
    """By the steps' classes and the data. A name that is taken gets a prime."""
    cases = {}
    for estimator, names in _ESTIMATORS:
        steps = [step for _, step in getattr(estimator, "steps", [("", estimator)])]
        for data in names.split():
            name = "+".join(type(step).__name__ for step in steps) + f"-{data}"
            while name in cases:
                name += "'"
            cases[name] = estimator, data
    return cases


SWEEP = _named()
# The converter's graph does not compute what the library does, so only ONNX Runtime can judge.
UNFAITHFUL = {
    "SGDClassifier-classes",
    "KNeighborsRegressor-levels",
    "LinearDiscriminantAnalysis-binary",
    "Normalizer-classes'",
    "CountVectorizer-texts",
    "LGBMRegressor-levels'",
    "XGBRegressor-zero-one",
}
# Trees that weigh both of two classes, on which ONNX Runtime gives wrong labels.
WRONG_IN_THE_PEER = {"LGBMClassifier-zero-one", "XGBClassifier-zero-one'"}
