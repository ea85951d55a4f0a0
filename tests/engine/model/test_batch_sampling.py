"""Sampling for a whole batch on the device gives what sampling each row on the host does."""

import math
import random

import pytest
import torch

from setpoint_engine.kernels.device import Device
from setpoint_engine.model.sampling import batch as batch_sampling
from setpoint_engine.model.sampling.batch import DeviceSampling, HostSampling
from setpoint_engine.model.sampling.row import BrokenModelError, Sampler, SamplingParams
from testkit.engines.checkpoints import VOCAB
from testkit.engines.serving import make_engine

CHOICES = {
    "temperature": [0, 0.3, 1, 2],
    "top_p": [1, 1, 0.9, 0.2, 0],
    "top_k": [0, 0, -1, 1, 5, 10**12],
    "min_p": [0, 0, 0.1],
    "presence_penalty": [0, 0, 1.5],
    "frequency_penalty": [0, 0, -0.5],
    "repetition_penalty": [1, 1, 1.7],
    "logit_bias": [{}, {4: 5.0, 9: -100.0}],
    "min_tokens": [0, 3],
    "logprobs": [None, None, 0, 3],
}


def on_the_device(outcomes):
    return DeviceSampling(outcomes, Device())


def step(make_sampling, samplers, logits):
    outcomes = {}
    sampling = make_sampling(outcomes)
    for part in (slice(0, 2), slice(2, None)):
        sampling.draw(dict(list(samplers.items())[part]), logits[part].clone())
    sampling.finish()
    return outcomes


@pytest.fixture(scope="module")
def grammar(tiny_model):
    return make_engine(tiny_model).model.grammars.compile('{"type": "array", "minItems": 9}')


@pytest.mark.parametrize("shortlist", [VOCAB, 6])
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_settings_draws_the_same_tokens(seed, shortlist, grammar, monkeypatch):
    monkeypatch.setattr(batch_sampling, "SHORTLIST", shortlist)
    monkeypatch.setattr(batch_sampling, "_LOGITS_FOR_A_THREAD", VOCAB)

    def run(make_sampling):
        rng, samplers = random.Random(seed), {}
        torch.manual_seed(seed)
        for row in range(rng.choice([3, 24])):
            settings = {name: rng.choice(values) for name, values in CHOICES.items()}
            params = SamplingParams(seed=row, stop_token_ids=frozenset([4]), **settings)
            samplers[row] = Sampler(
                params, rng.choices(range(VOCAB), k=40), grammar if row % 4 == 1 else None
            )
        return [step(make_sampling, samplers, 3 * torch.randn(len(samplers), VOCAB)) for _ in range(8)]

    assert run(on_the_device) == run(HostSampling) == run(lambda outcomes: HostSampling(outcomes, threads=3))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_p": 0.5, "logprobs": 1}], ids=str)
def test_a_row_that_allows_no_draw_fails_alone(settings):
    logits = torch.tensor([[math.nan, 1], [-99, 1], [math.inf, 1], [-math.inf, -math.inf]])
    outcomes = step(
        on_the_device, {row: Sampler(SamplingParams(**settings), [0]) for row in range(4)}, logits
    )
    assert outcomes.pop(1).id == 1
    assert [type(outcome) for outcome in outcomes.values()] == [BrokenModelError] * 3


def test_top_p_waits_for_the_device_again_only_for_a_draw_past_the_shortlist(monkeypatch):
    waits = []
    monkeypatch.setattr(Device, "download", lambda _, tensor: waits.append(1) or tensor)
    logits = -2 * torch.arange(1, 5000).log().expand(200, -1)  # 0.9999 of it is in some 2,700 tokens
    samplers = {row: Sampler(SamplingParams(top_p=0.9999, seed=row), [0]) for row in range(200)}
    samplers[7].next_uniform = 0.9999
    assert step(on_the_device, samplers, logits)[7].id > batch_sampling.SHORTLIST
    assert 2 <= len(waits) <= 3


def test_a_prompt_gets_the_same_scores():
    logits, scores = torch.randn(4, 9), []
    for make_sampling in (on_the_device, HostSampling):
        sampler = Sampler(SamplingParams(logprobs=2, scores_prompt=True), [5, 1, 8, 0, 3])
        sampling = make_sampling({})
        sampling.score_prompt(sampler, range(3), logits[:3])
        sampling.score_prompt(sampler, range(3, 4), logits[3:])
        sampling.finish()
        scores.append(sampler.prompt_scores)
    assert scores[0] == scores[1] and [token.id for token in scores[0]] == [5, 1, 8, 0, 3]
