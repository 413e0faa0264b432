"""Chooses a sequence's next token from its logits."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.wire.generation import GenerationRequest

# A draw finds its block of weights first, since a running sum over all of them is slow.
_BLOCK = 256
# Below this the quotients would leave float32's range, and the likeliest token wins anyway.
_LOWEST_TEMPERATURE = 1e-6
# Stands for a log-probability of -inf, which JSON cannot hold.
_IMPOSSIBLE = -9999.0


class Sampler:
    """Its draws follow from the seed and the choice's index alone, one for each token."""

    def __init__(self, wanted: GenerationRequest, seed: int, index: int) -> None:
        self._wanted = wanted
        self._is_greedy = wanted.temperature < _LOWEST_TEMPERATURE
        self._random = np.random.default_rng([seed % 2**64, index])
        self._biased = np.array([int(token) for token in wanted.logit_bias], np.intp)
        self._biases = np.array([*wanted.logit_bias.values()], np.float32)
        self._counts = Counter[int]()

    def choose(self, logits: Array) -> int:
        """A few logits change meanwhile, since a copy of all costs more than the choice."""
        scores = logits.astype(np.float32, copy=False)
        originals = []
        try:
            for tokens, offsets in self._adjustments():
                originals.append((tokens, before := scores[tokens]))
                scores[tokens] = before + offsets
            return self._choose_from(scores)
        finally:
            for tokens, before in reversed(originals):
                scores[tokens] = before

    def _choose_from(self, scores: Array) -> int:
        # Any NaN counts as the largest.
        token = int(scores.argmax())
        if not math.isfinite(highest := scores[token]):
            raise GerundError(Code.NON_FINITE, f"the logits hold {highest}")
        if not self._is_greedy:
            token = self._draw(scores, highest)
        self._counts[token] += 1
        return token

    def _adjustments(self) -> Iterator[tuple[Array, Array]]:
        """Tokens, and what to add to their logits."""
        once, each = self._wanted.presence_penalty, self._wanted.frequency_penalty
        if self._biased.size:
            yield self._biased, self._biases
        if (once or each) and self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            yield np.fromiter(self._counts, np.intp), -(once + each * counts)

    def _draw(self, scores: Array, highest: float) -> int:
        wanted, fraction = self._wanted, self._random.random()
        with np.errstate(over="ignore"):
            weights = scores - highest
            weights *= np.float32(1 / wanted.temperature)
        np.exp(weights, out=weights)
        if 0 < wanted.top_k < len(weights):
            weights[weights < np.partition(weights, -wanted.top_k)[-wanted.top_k]] = 0
        if wanted.top_p == 1:
            return _pick(weights, fraction)
        nucleus = _nucleus(weights, wanted.top_p)
        return int(nucleus[_pick(weights[nucleus], fraction)])


def _nucleus(weights: Array, share: float) -> Array:
    """The fewest tokens that have this share of the weight, and any that tie with the last."""
    total = float(weights.sum())
    # All the lighter ones together weigh less than what is left out, so they need no sorting.
    candidates = np.flatnonzero(weights >= (1 - share) * total / (2 * len(weights)))
    heavy = weights[candidates]
    falling = np.sort(heavy)[::-1]
    last = int(falling.cumsum(dtype=np.float64).searchsorted(share * total))
    return np.asarray(candidates[heavy >= falling[min(last, len(falling) - 1)]])


def _pick(weights: Array, fraction: float) -> int:
    """The index at which the running sum of the weights passes that fraction of their total."""
    block, fraction = _locate(
        np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), fraction
    )
    start = block * _BLOCK
    return start + _locate(weights[start : start + _BLOCK], fraction)[0]


def _locate(weights: Array, fraction: float) -> tuple[int, float]:
    """As `_pick`, with the fraction of that weight which is left. No weight of 0 is found."""
    sums = weights.cumsum(dtype=np.float64)
    point = min(fraction * sums[-1], math.nextafter(sums[-1], 0))
    index = int(sums.searchsorted(point, "right"))
    return index, (point - (sums[index - 1] if index else 0)) / float(weights[index])


def log_probabilities(logits: Array, token: int, alternatives: int) -> list[tuple[int, float]]:
    """The token's, and then those of the likeliest tokens, best first."""
    with np.errstate(over="ignore"):
        shifted = np.subtract(logits, logits.max(), dtype=np.float32)
    normaliser = math.log(np.exp(shifted).sum())
    best = np.empty(0, np.intp)
    if count := min(alternatives, len(shifted)):
        best = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
        best = best[np.argsort(-shifted[best], kind="stable")[:count]]
    tokens = (token, *best.tolist())
    return [(one, max(float(shifted[one]) - normaliser, _IMPOSSIBLE)) for one in tokens]
