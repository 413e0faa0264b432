"""Streams, events and offsets, checked against reachability worked out by brute force."""

import itertools
import random

import pytest

from gerund.plan.memory import Lifetime, lay_out_arena, peak_bytes
from gerund.plan.streams import schedule


def random_dependencies(seed):
    rng = random.Random(seed)
    return [set(rng.sample(range(step), min(step, rng.randint(0, 3)))) for step in range(24)]


def ancestors(order, without=None):
    found, tails = [], {}
    for step, stream in enumerate(order.streams):
        direct = [other for other in order.waits[step] if (other, step) != without]
        direct += [tails[stream]] if stream in tails else []
        found.append(set(direct).union(*(found[other] for other in direct)))
        tails[stream] = step
    return found


@pytest.mark.parametrize("streams", [1, 2, 4])
def test_events_are_sufficient_and_each_is_needed(streams):
    for seed in range(40):
        dependencies = random_dependencies(seed)
        order = schedule(dependencies, streams)
        before = ancestors(order)
        for step, wanted in enumerate(dependencies):
            assert wanted <= before[step]
            for other in order.waits[step]:
                assert other not in ancestors(order, without=(other, step))[step]
            unordered = [later for later in range(step, 24) if step not in before[later]]
            assert order.horizons[step] == max(unordered)


def test_branches_get_streams_of_their_own():
    order = schedule([set(), {0}, {0}, {1}, {2}, {3, 4}], 4)
    assert order.streams == [0, 0, 1, 0, 1, 0]
    assert order.waits == [[], [], [0], [], [], [4]]


def test_blocks_that_live_together_never_overlap():
    rng = random.Random(0)
    starts = [rng.randrange(100) for _ in range(200)]
    lifetimes = [Lifetime(rng.randint(1, 5000), s, s + rng.randrange(40)) for s in starts]
    offsets, size = lay_out_arena(lifetimes)
    assert all(offset % 64 == 0 for offset in offsets)
    for (a, at), (b, bt) in itertools.combinations(zip(lifetimes, offsets, strict=True), 2):
        if a.first <= b.last and b.first <= a.last:
            assert at + a.nbytes <= bt or bt + b.nbytes <= at
    assert size >= peak_bytes(lifetimes)


def test_a_chain_needs_two_blocks():
    lifetimes = [Lifetime(640, step, step + 1) for step in range(100)]
    assert lay_out_arena(lifetimes)[1] == peak_bytes(lifetimes) == 1280
