"""The node tests of `onnx.backend.test`."""

import copy
import dataclasses
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.runner import Runner

from gerund import backend

_CACHE = Path(__file__).parents[2] / "build" / f"onnx-{onnx.__version__}-all-node-cases.pickle"


def _load_cases():
    """By name. onnx takes ten seconds to generate them, so they are kept in build/."""
    if not _CACHE.exists():
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings(action="ignore"):
            cases = load_model_tests(kind="node")
        _CACHE.parent.mkdir(exist_ok=True)
        partial = _CACHE.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(cases))
        partial.replace(_CACHE)
    return {case.name.removeprefix("test_"): case for case in pickle.loads(_CACHE.read_bytes())}


def _is_numeric(model):
    return all(
        info.type.HasField("tensor_type")
        and info.type.tensor_type.elem_type != onnx.TensorProto.STRING
        for info in (*model.graph.input, *model.graph.output)
    )


def as_arrays(tensors):
    return [_as_array(x) for x in tensors]


def _as_array(x):
    """A sequence stays a list, and an empty optional None."""
    if x is None or isinstance(x, list):
        return x
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def with_constant_operands(case):
    """The case with all inputs but the first as initializers, as weights are in real models."""
    model, (inputs, expected) = copy.deepcopy(case.model), case.data_sets[0]
    for info, array in zip(model.graph.input[1:], as_arrays(inputs[1:]), strict=True):
        model.graph.initializer.append(numpy_helper.from_array(array, info.name))
    del model.graph.input[1:]
    return dataclasses.replace(case, model=model, data_sets=[(inputs[:1], expected)])


def run_case(case, device, **options):
    """Run a case and judge it by onnx's own comparison and tolerances."""
    prepared = backend.prepare(case.model, device, **options)
    try:
        for inputs, expected in case.data_sets:
            outputs = prepared.run(as_arrays(inputs))
            for wanted, found in zip(as_arrays(expected), outputs, strict=True):
                # Item by item, since onnx cannot compare a sequence of scalars as a whole.
                assert isinstance(found, list) == isinstance(wanted, list)
                pair = (wanted, found) if isinstance(wanted, list) else ([wanted], [found])
                Runner.assert_similar_outputs(*pair, case.rtol, case.atol)
    finally:
        prepared.close()


_ALL = _load_cases()
# Those with only numbers in and out, and those with strings, sequences or optionals.
CASES = {name: case for name, case in _ALL.items() if _is_numeric(case.model)}
OBJECT_CASES = {name: case for name, case in _ALL.items() if name not in CASES}
