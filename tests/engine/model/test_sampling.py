import math
from collections import Counter

import pytest
import torch

from setpoint_engine.model.sampling.row import Sampler, SamplingError, SamplingParams

PROBABILITIES = [0.1, 0.4, 0.2, 0.3]


def draws(count, logits=None, prompt=(0,), **params):
    sampler = Sampler(SamplingParams(seed=1, **params), prompt)
    logits = torch.tensor(PROBABILITIES).log() if logits is None else torch.tensor(logits)
    return [sampler.sample(logits.clone()).id for _ in range(count)]


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"logit_bias": {0: math.log(5), 1: -100}}, [5, 0, 2, 3]),
    ],
)
def test_draws_follow_the_distribution_asked_for(params, weights):
    counts = Counter(draws(2000, **params))
    for token, weight in enumerate(weights):
        assert counts[token] / 2000 == pytest.approx(weight / sum(weights), abs=0.035 if weight else 0)


def test_top_p_reaches_past_the_shortlist_when_the_mass_is_spread():
    tokens = draws(300, torch.linspace(0, -0.01, 4000).tolist(), top_p=0.5)
    assert 1500 < max(tokens) < 2000


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 4.0}, [1, 2, 0, 0, 0]),  # token 0 is in the prompt
        ({"min_tokens": 2, "stop_token_ids": frozenset([0])}, [1, 1, 0, 0, 0]),
    ],
)
def test_penalties_and_min_tokens(params, expected):
    assert draws(5, [3.0, 2.0, 1.0], temperature=0, **params) == expected


def test_logprobs_are_the_models_own():
    sampler = Sampler(SamplingParams(temperature=0, logprobs=2, logit_bias={0: 50}), [0])
    token = sampler.sample(torch.tensor(PROBABILITIES).log())
    assert (token.id, token.logprob) == (0, pytest.approx(math.log(0.1)))
    assert [other for other, _ in token.alternatives] == [1, 3]


@pytest.mark.parametrize("logits", [[math.nan, 1.0], [math.inf, 1.0], [-math.inf, -math.inf]])
def test_logits_that_allow_no_draw_fail_only_their_request(logits):
    with pytest.raises(SamplingError):
        draws(1, logits)


def test_tokens_of_equal_weight_are_all_drawn_and_one_of_none_never_is():
    logits = [-math.inf] * 300 + [0.0] * 3 + [-math.inf] * 300
    assert set(draws(60, logits)) == set(draws(60, logits, top_p=0.9)) == {300, 301, 302}
    for uniform in (0, math.nextafter(1, 0)):
        sampler = Sampler(SamplingParams(), [0])
        sampler.next_uniform = uniform
        assert sampler.sample(torch.tensor(logits)).id == (302 if uniform else 300)
