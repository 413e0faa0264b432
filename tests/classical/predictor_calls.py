"""Random predictors of every form, each as a model of one node."""

from itertools import product

import numpy as np
from onnx import numpy_helper

from tests.classical.peer import ml
from tests.ops.single_nodes import floats

TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
TYPES = (np.float32, np.float64, np.int32, np.int64)
FEATURES = 5
# Few, so that features often lie on a threshold.
_NUMBERS = (-2.0, -1.0, -0.0, 0.0, 0.5, 1.0, 3.0)
_EXTREMES = (np.nan, np.inf, -np.inf)


def tree_rows(dtype=np.float32, count=61):
    numbers = _NUMBERS + _EXTREMES * (np.dtype(dtype).kind == "f")
    return np.random.default_rng(0).choice(numbers, (count, FEATURES)).astype(dtype)


def trees(role, targets, *, signed=True, modes=MODES, one_target_each=False, count=6, seed=0):
    """The attributes of lopsided trees. The first tree is a lone leaf."""
    rng, nodes, weights = np.random.default_rng(seed), [], []

    def grow(tree, depth):
        place = len(nodes)
        nodes.append([tree, place, 0, "LEAF", 0.0, 0, 0, 0])
        if tree and depth < 6 and rng.random() < 0.9 - depth / 10:
            test = rng.integers(FEATURES), rng.choice(modes), rng.choice(_NUMBERS + _EXTREMES)
            nodes[place][2:] = *test, rng.integers(2), grow(tree, depth + 1), grow(tree, depth + 1)
        else:
            for target in [targets[tree // 2 % len(targets)]] if one_target_each else targets:
                weight = rng.standard_normal() if signed else rng.random() / count
                weights.append((tree, place, target, weight))
        return place

    for tree in range(count):
        grow(2 * tree, 0)
    fields = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids"
    names = [f"nodes_{field}" for field in (*fields.split(), "falsenodeids")]
    names += [f"{role}_{field}" for field in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes, strict=True), *zip(*weights, strict=True))
    return {name: np.array(column).tolist() for name, column in zip(names, columns, strict=True)}


def regressor(x, targets=1, *, shape=None, **attrs):
    grown = trees("target", range(targets), **(shape or {}))
    return ml("TreeEnsembleRegressor", x, **{"n_targets": targets, **grown, **attrs})


def classifier(x, labels, targets=None, *, shape=None, **attrs):
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    grown = trees("class", targets or range(len(labels)), **(shape or {}))
    return ml("TreeEnsembleClassifier", x, **{f"classlabels_{kind}": labels, **grown, **attrs})


def ensemble(x, targets=3, **attrs):
    """Four complete trees in the form of opset 5, with sets of one to three members."""
    rng, size = np.random.default_rng(1), 7
    # Sets hold categories, and ONNX Runtime drops a fraction before it looks one up.
    x = np.trunc(x)
    own = np.tile(np.arange(size), 4)
    firsts = np.arange(len(own)) - own
    modes = rng.integers(7, size=len(own)).astype(np.uint8)
    sets = [[*np.trunc(rng.choice(_NUMBERS, 1 + i % 3)), np.nan] for i in range((modes == 6).sum())]
    sides = {}
    for side, step in (("true", 1), ("false", 2)):
        child = 2 * own + step
        leaf = firsts // size * (size + 1) + child - size
        sides[f"nodes_{side}leafs"] = (child >= size).astype(int).tolist()
        sides[f"nodes_{side}nodeids"] = np.where(child >= size, leaf, firsts + child).tolist()
    tensors = {
        "nodes_modes": modes,
        "nodes_splits": rng.choice(_NUMBERS, len(own)).astype(x.dtype),
        "membership_values": np.concatenate(sets).astype(x.dtype),
        "leaf_weights": (rng.random(32) / 4).astype(x.dtype),
    }
    listed = {
        "n_targets": targets,
        "tree_roots": firsts[::size].tolist(),
        "nodes_featureids": rng.integers(FEATURES, size=len(own)).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(2, size=len(own)).tolist(),
        "leaf_targetids": rng.integers(targets, size=32).tolist(),
        **{name: numpy_helper.from_array(array) for name, array in tensors.items()},
    }
    return ml("TreeEnsemble", x, opset=5, **listed | sides | attrs)


def _trees():
    x, shares = tree_rows(), {"signed": False}
    for dtype in TYPES[:2]:
        yield f"regressor-{dtype.__name__}", regressor(tree_rows(dtype), 3, base_values=[1.0, 2, 3])
    for dtype in TYPES:
        yield f"classifier-{dtype.__name__}", classifier(tree_rows(dtype), [7, 3, 5])
    for mode in MODES:
        yield mode, regressor(x, shape={"modes": [mode]}, opset=3)
    for targets, transform in product((1, 3), TRANSFORMS):
        shape = {"shape": shares, "post_transform": transform}
        yield f"regressor-{targets}-{transform}", regressor(x, targets, **shape)
        number = TRANSFORMS.index(transform)
        yield f"ensemble-{targets}-{transform}", ensemble(x, targets, post_transform=number)
    for number, name in enumerate(("AVERAGE", "SUM", "MIN", "MAX")):
        sparse = {"shape": {"one_target_each": True}, "base_values": [0.5] * 4}
        yield f"regressor-{name}", regressor(x, 4, aggregate_function=name, **sparse)
        yield f"ensemble-{name}", ensemble(x, aggregate_function=number)
    for transform, signed, bases in product(TRANSFORMS[:4], (0, 1), (None, [0.1], [0.1, 0.2])):
        attrs = {"shape": {"signed": signed}, "post_transform": transform, "base_values": bases}
        yield f"binary-{transform}-{signed}-{bases}", classifier(x, [4, 9], [0], **attrs)
    for transform in TRANSFORMS:
        attrs = {"shape": shares, "post_transform": transform}
        yield f"classifier-{transform}", classifier(x, ["a", "é", "c"], **attrs)
    boosted = {"shape": {"one_target_each": True}, "base_values": [0.1, 0.2, 0.3]}
    yield "boosted", classifier(x, [0, 1, 2], post_transform="SOFTMAX", **boosted)
    yield "many-classes", classifier(tree_rows(count=300), list(range(37)))
    yield "second-class-weighed", classifier(x, ["no", "yes"], [1])
    yield "no-missing-values", regressor(x, nodes_missing_value_tracks_true=None)
    yield "only-a-leaf", regressor(x, shape={"count": 1})
    yield "ensemble-float64", ensemble(tree_rows(np.float64))
    precise = regressor(tree_rows(np.float64) + 1e-12, opset=3, nodes_values=None)
    thresholds = np.array(trees("target", [0])["nodes_values"]) + 1e-12
    precise.attrs["nodes_values_as_tensor"] = numpy_helper.from_array(thresholds)
    yield "float64-thresholds", precise


def _listed(*shape, scale=1.0):
    return (floats(*shape) * scale).ravel().tolist()


def _rows(dtype=np.float32):
    return (floats(21, 11) * (1 if np.dtype(dtype).kind == "f" else 2)).astype(dtype)


def linear(x, columns, labels=None, **attrs):
    """Its scores are mostly from 0 to 1, which PROBIT needs."""
    given = {"coefficients": _listed(columns, 11, scale=0.02), "intercepts": [0.5] * columns}
    if labels is None:
        return ml("LinearRegressor", x, **given | {"targets": columns} | attrs)
    kind = "strings" if isinstance(labels[0], str) else "ints"
    return ml("LinearClassifier", x, **given | {f"classlabels_{kind}": labels} | attrs)


def _linear_models():
    x = _rows()
    for transform in TRANSFORMS:
        yield f"regressor-1-{transform}", linear(x, 1, post_transform=transform)
        yield f"regressor-3-{transform}", linear(x, 3, post_transform=transform)
        yield f"classifier-2-{transform}", linear(x, 2, [4, 9], post_transform=transform)
        yield f"classifier-3-{transform}", linear(x, 3, ["a", "b", "c"], post_transform=transform)
    for transform in TRANSFORMS[:4]:
        binary = linear(x, 1, [4, 9], post_transform=transform, intercepts=[0.0])
        yield f"binary-{transform}", binary
    for dtype in TYPES[1:]:
        yield f"classifier-{dtype.__name__}", linear(_rows(dtype), 29, list(range(29)))
    yield "no-intercepts", linear(x, 2, intercepts=None)
    yield "one-row", linear(x[0], 1, targets=None)


def machine(x, counts, *, calibrated=False, **attrs):
    classes, vectors = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    given = {
        "support_vectors": _listed(vectors, 11),
        "coefficients": _listed(max(1, classes - 1), vectors),
        "rho": _listed(max(1, pairs), scale=0.1),
        "kernel_params": [0.05, 0.5, 3.0],
    }
    if classes == 1:
        return ml("SVMRegressor", x, **given | {"n_supports": vectors} | attrs)
    given |= {"classlabels_ints": list(range(5, 5 + classes)), "vectors_per_class": counts}
    if calibrated:
        given |= {"prob_a": [-2.0] * pairs, "prob_b": _listed(pairs, scale=0.2)}
    return ml("SVMClassifier", x, **given | attrs)


def _machines():
    x, rbf = _rows(), {"kernel_type": "RBF"}
    for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        yield f"regressor-{kernel}", machine(x, [13], kernel_type=kernel)
        yield f"classifier-{kernel}", machine(x, [4, 1, 9, 3], kernel_type=kernel)
    for counts, calibrated, transform in product(([3, 4], [3, 4, 2]), (0, 1), TRANSFORMS[:4]):
        attrs = {"calibrated": calibrated, "post_transform": transform}
        yield f"{len(counts)}-classes-{calibrated}-{transform}", machine(x, counts, **rbf, **attrs)
    for dtype in TYPES[1:]:
        yield f"classifier-{dtype.__name__}", machine(_rows(dtype), [2] * 9, calibrated=True, **rbf)
    yield "probit", machine(x, [3, 4, 2], calibrated=True, post_transform="PROBIT", **rbf)
    yield "one-class", machine(x, [13], one_class=1, **rbf)
    yield "strings", machine(x, [3, 4], classlabels_ints=None, classlabels_strings=["x", "y"])
    plain = {"rho": [0.5], "kernel_params": [0.0] * 3}
    yield "linear-regressor", ml("SVMRegressor", x, coefficients=_listed(11), **plain)
    labelled = {"coefficients": _listed(3, 11), "classlabels_ints": [1, 2, 3]}
    yield "linear-classifier", ml("SVMClassifier", x, **labelled, **plain)


PREDICTOR_CALLS = {
    f"{family}-{name}": single
    for family, calls in (("trees", _trees), ("linear", _linear_models), ("svm", _machines))
    for name, single in calls()
}
