import numpy as np

from gerund.runtime import cache
from tests.runtime.support import floats, load

PAIR = "g (float[batch,3] a, float[batch,3] b) => (float[batch,3] y) { y = Add(a, b) }"
# The largest position decides a shape, so the planner keeps all n of them, and plans for each n.
POSITIONS = """
g (float[n] x) => (float[m] y) <int64 zero = {0}, int64 one = {1}> {
    n = Size(x)
    positions = Range(zero, n, one)
    last = ReduceMax(positions)
    y = ConstantOfShape(last)
}
"""
CHAIN = """
g (float[n, 64] x) => (float[n, n] y) {
    turned = Transpose(x)
    scores = MatMul(x, turned)
    y = Softmax(scores)
}
"""


def test_plans_are_reused_within_a_bound():
    with load(PAIR, "emulator") as model:
        for size in (1, 2, 1, *range(3, cache.MOST_PLANS + 9), 1):
            ones = np.ones((size, 3), np.float32)
            assert model.run({"a": ones, "b": ones}).outputs["y"].sum() == 6 * size
        assert model.plan_cache()["hits"] == 1
        assert model.plan_cache()["plans"] == cache.MOST_PLANS


def test_large_plans_leave_the_others_alone_and_are_few(device):
    with load(POSITIONS, device) as model:

        def run(size):
            assert model.run({"x": np.zeros(size, np.float32)}).outputs["y"].size == size - 1

        run(5)
        for extra in range(cache.MOST_LARGE_PLANS + 1):
            run(cache.MOST_BYTES // 8 + extra)
        run(5)
        assert model.plan_cache() == {
            "plans": cache.MOST_LARGE_PLANS + 1,
            "hits": 1,
            "misses": cache.MOST_LARGE_PLANS + 2,
        }


def test_looking_at_a_plan_takes_no_memory_and_no_place_in_the_cache(device):
    with load(CHAIN, device, optimisation=0) as model:
        model.run({"x": floats(8, 64)})
        before = model.describe()
        (segment,) = model.describe_plan({"x": (4000, 64)})["segments"]
        assert segment["arena_bytes"] >= 4000 * 4000 * 4
        assert model.describe() == before
        assert model.describe_plan()["segments"][0]["shapes"] == {"x": [8, 64]}
