import numpy as np
import pytest

from gerund.errors import GerundError
from tests.runtime.support import floats, load

PAIR = "g (float[batch,3] a, float[batch,3] b) => (float[batch,3] y) { y = Add(a, b) }"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": floats(2, 3), "c": floats(2, 3)}, "unknown input 'c'; the model has 'a', 'b'"),
        ({"a": floats(2, 3)}, "input 'b' (float32[batch, 3]) is missing; the request has 'a'"),
        ({"a": floats(3), "b": floats(2, 3)}, "'a' (float32[batch, 3]) needs rank 2: got rank 1"),
        ({"a": floats(2, 4), "b": floats(2, 3)}, "needs size 3 on axis 1: got [2, 4]"),
        ({"a": floats(2, 3), "b": floats(4, 3)}, "[2, 3] and [4, 3] do not broadcast"),
        ({"a": np.ones((2, 3)), "b": floats(2, 3)}, "has the wrong type: got float64"),
    ],
)
def test_a_wrong_input_is_named(inputs, message):
    with load(PAIR) as model:
        # Neither an accepted request nor a refused one makes the next pass.
        model.run({"a": floats(2, 3), "b": floats(2, 3)})
        for _ in range(2):
            with pytest.raises(GerundError) as caught:
                model.run(inputs)
            assert caught.value.code == "invalid_argument"
            assert message in caught.value.message


def test_inputs_may_lie_in_any_order(device):
    a, b = floats(4, 3), floats(4, 6)
    odd = {"a": np.asfortranarray(a).astype(">f4"), "b": b[::-1, ::2]}
    with load(PAIR, device) as model:
        np.testing.assert_array_equal(model.run(odd).outputs["y"], a + b[::-1, ::2])


def test_an_index_out_of_range_names_the_operator_and_the_model_serves_on(device):
    text = "g (int64[n] i) => (float[n] y) <float[3] t = {1,2,3}> { [lookup] y = Gather(t, i) }"
    with load(text, device) as model:
        for index in (3, -4, 2**40):
            with pytest.raises(GerundError, match=f"lookup.*{index}") as caught:
                model.run({"i": np.array([0, index])})
            assert caught.value.code == "invalid_argument"
        assert model.run({"i": np.array([-1, 0])}).outputs["y"].tolist() == [3, 1]


def test_a_request_past_the_memory_limit_is_refused_before_allocating(device):
    text = "g (float[1] x, int64[2] s) => (float[a,b] y) { [grow] y = Expand(x, s) }"
    with load(text, device, memory_limit=2**20) as model:
        with pytest.raises(GerundError, match=r"grow.*limit is 1,048,576") as caught:
            model.run({"x": floats(1), "s": np.array([2**20, 2**20])})
        assert caught.value.code == "resource_exhausted"


def test_reshapes_cost_no_task(device):
    text = """g (float[n,6] x) => (float[m] y) <int64[3] s = {0,2,3}, int64[1] flat = {-1}> {
      r = Reshape(x, s)
      e = Softmax(r)
      y = Reshape(e, flat)
    }"""
    with load(text, device, optimisation=0) as model:
        (segment,) = model.describe_plan({"x": (4, 6)})["segments"]
    assert [task["op_type"] for task in segment["tasks"]] == ["Softmax"]
    assert segment["arena_bytes"] == 0


def test_a_seed_repeats_random_numbers(device):
    text = "g (float[50] x) => (float[50] y) { y = RandomNormalLike(x) }"
    with load(text, device) as model:
        first, second = (model.run({"x": floats(50)}) for _ in range(2))
        again = model.run({"x": floats(50)}, seed=first.seed)
    assert not np.array_equal(first.outputs["y"], second.outputs["y"])
    np.testing.assert_array_equal(first.outputs["y"], again.outputs["y"])
