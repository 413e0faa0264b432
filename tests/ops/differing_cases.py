"""What the node tests whose expected outputs Gerund does not give must give instead."""

import copy
import dataclasses

import numpy as np
from onnx import helper

from gerund import backend
from tests.ops.node_cases import as_arrays
from tests.runtime.support import run_onnxruntime

_DRAWS = 20_000


def _run(case, device):
    """The inputs, the expected output and the one that Gerund gives."""
    ((inputs, expected),) = case.data_sets
    inputs, (wanted,) = as_arrays(inputs), as_arrays(expected)
    (found,) = backend.run_model(case.model, inputs, device)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    return inputs, wanted, found


def draws_with_the_given_probabilities(case, device):
    """Seeded, and with each probability repeated, so that the share of ones can be checked."""
    ((inputs, expected),), model = case.data_sets, copy.deepcopy(case.model)
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value *= _DRAWS
    drawing = model.graph.node[0]
    if all(attribute.name != "seed" for attribute in drawing.attribute):
        drawing.attribute.append(helper.make_attribute("seed", 1.0))
    data_set = ([np.tile(inputs[0], _DRAWS)], [np.tile(expected[0], _DRAWS)])
    _, _, draws = _run(dataclasses.replace(case, model=model, data_sets=[data_set]), device)

    # ONNX's function body is `uniform > p`, which is 1 with the other probability.
    chance = inputs[0] if drawing.op_type == "Bernoulli" else 1 - inputs[0]
    assert set(np.unique(draws)) == {0, 1}
    error = abs(draws.reshape(_DRAWS, -1).mean(axis=0, dtype=float) - chance)
    assert (error <= 4.5 * np.sqrt(chance * (1 - chance) / _DRAWS)).all(), error


def loses_only_what_adding_one_rounds_away(case, device):
    """log(1 + t) is t for a tiny t, and the sum is at most half a unit in the last place off."""
    _, wanted, found = _run(case, device)
    np.testing.assert_allclose(found, wanted, case.rtol, np.finfo(wanted.dtype).eps / 2)


def is_within_two_units_in_the_last_place(case, device):
    _, wanted, found = _run(case, device)
    np.testing.assert_array_max_ulp(found, wanted, 2)


def matches_onnxruntime(case, device):
    (x,), _, found = _run(case, device)
    (wanted,) = run_onnxruntime(case.model, {case.model.graph.input[0].name: x}).values()
    np.testing.assert_allclose(found, wanted, case.rtol, case.atol)
