import numpy as np
import pytest

from gerund import backend
from tests.ops.single_nodes import call, f32

MANY = np.zeros(20_000, np.float32)
# With a seed each draw is fixed, so these cannot fail by chance.
SEEDED = {"seed": 5.0}


def run(single):
    return backend.run_model(single.model(), single.feeds, "emulator")


@pytest.mark.parametrize(
    ("single", "mean", "deviation"),
    [
        (call("RandomNormalLike", 22, MANY, mean=3.0, scale=2.0, **SEEDED), 3, 2),
        (call("RandomUniformLike", 22, MANY, low=1.0, high=4.0, **SEEDED), 2.5, 3 / 12**0.5),
        (call("Bernoulli", 22, MANY + 0.2, **SEEDED), 0.2, 0.4),
        (call("Multinomial", 22, np.log(f32(1, 4))[None], sample_size=20_000, **SEEDED), 0.8, 0.4),
        (call("Dropout", 22, MANY + 1, np.float32(0.2), np.True_, seed=5), 1, 0.5),
    ],
    ids=str,
)
def test_draws_have_their_distribution_and_follow_the_seed(single, mean, deviation):
    (draws,) = run(single)
    assert draws.mean() == pytest.approx(mean, abs=0.03 * deviation)
    assert draws.std() == pytest.approx(deviation, rel=0.03)
    np.testing.assert_array_equal(draws, run(single)[0])


def test_without_a_seed_each_run_draws_anew():
    single = call("RandomNormalLike", 22, MANY)
    prepared = backend.prepare(single.model(), "emulator")
    assert not np.array_equal(prepared.run(single.feeds)[0], prepared.run(single.feeds)[0])
