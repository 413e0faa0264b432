"""Draws against probabilities worked out by hand."""

import numpy as np
import pytest

from gerund.wire.generation import GenerationRequest
from gerund_daemon.worker.generation.sampling import Sampler
from tests.daemon.support import fails

# Spread over several blocks of a vocabulary in which nothing else is possible.
PLACES = [700, 3, 256, 255]
CHANCES = np.array([0.5, 0.25, 0.15, 0.1])
DRAWS = 2000


def sampler(**options):
    return Sampler(GenerationRequest([0], **options), seed=1, index=0)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
        ({"top_p": 0.8}, [0.5, 0.25, 0.15, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 2}, [0.5, 0.25, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0.5, 0.25, 0, 0]),
        ({"logit_bias": {700: -100, "255": np.log(4)}}, [0, 0.25, 0.15, 0.4]),
    ],
)
def test_tokens_come_as_often_as_they_should(options, weights):
    logits = np.full(701, -np.inf, np.float32)
    logits[PLACES] = np.log(CHANCES) + 1000
    drawing = sampler(**options)
    counts = np.bincount([drawing.choose(logits) for _ in range(DRAWS)], minlength=701)
    chances = np.divide(weights, np.sum(weights))
    assert counts[PLACES].sum() == DRAWS
    deviation = np.sqrt(DRAWS * chances * (1 - chances))
    assert (abs(counts[PLACES] - DRAWS * chances) <= 4 * deviation).all()


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"presence_penalty": 1.2}, [0, 1, 0, 0, 0, 0]),
        ({"frequency_penalty": 0.8}, [0, 0, 1, 0, 1, 2]),
    ],
)
def test_penalties_count_the_tokens_that_were_made(options, tokens):
    logits, choosing = np.array([2, 1, 0], np.float16), sampler(temperature=0, **options)
    assert [choosing.choose(logits) for _ in tokens] == tokens
    assert logits.tolist() == [2, 1, 0]


def test_a_token_that_is_biased_and_penalised_keeps_its_logit():
    logits = np.array([0.1, 1, 0], np.float32)
    choosing = sampler(temperature=0, logit_bias={0: 2}, frequency_penalty=0.7)
    assert [choosing.choose(logits) for _ in range(3)] == [0, 0, 1]
    assert logits.tolist() == np.float32([0.1, 1, 0]).tolist()


@pytest.mark.parametrize("logits", [[1, np.nan], [np.inf, 1], [-np.inf, -np.inf]])
def test_no_token_is_drawn_from_spoilt_logits(logits):
    with fails("non_finite", "the logits hold"):
        sampler().choose(np.array(logits, np.float32))
