"""The compiled twin must do, step for step, what the engine's own scheduler does."""

import random
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import pytest

from setpoint_engine.core.config import Admission, Preemption, SchedulerConfig, SwapConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_tuner.slo import Slo
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.workload import Arrival, Workload
from testkit.simulation.engine import Engine

COST = CostModel(0.01, 1e-4, ((16, 2e-4),), 0.003, 3e-4, 2e-4, experts=0.004, expert_share=0.25, tile=8)
WITH_CONTEXT = replace(COST, prefill_position=1e-7, decode_position=2e-6)


def step_by_step(config, knobs, cost, workload):
    """The jobs, the preemptions, and when the last step ended."""
    engine, jobs, preemptions, now = Engine(config, knobs, cost, random.Random(0), 0), [], 0, 0.0
    unsent = list(workload.requests)
    while unsent or engine.jobs:
        if workload.clients:
            while unsent and len(engine.jobs) < workload.clients:
                jobs.append(engine.add(unsent.pop(0), now))
        else:
            now = now if engine.jobs else max(now, unsent[0].arrival)
            while unsent and unsent[0].arrival <= now:
                jobs.append(engine.add(what := unsent.pop(0), what.arrival))
        step = engine.begin(now)
        engine.complete()
        now, preemptions = now + step.seconds, preemptions + step.preemptions
    return jobs, preemptions, now


def any_case(rng, **config):
    budget = rng.choice([8, 24, 100, 512])
    knobs = Knobs(rng.randint(1, min(budget, 20)), budget, rng.randint(4, budget), 1.0)
    memory = MemoryPlan(rng.choice([30, 60, 1000]), 0, 0, 0, 1, 16)
    times = [0, *sorted(rng.uniform(0, 20) for _ in range(59))]
    requests = [Arrival(at, rng.randint(1, 300), rng.randint(1, 150)) for at in times]
    return SchedulerConfig(memory, 512, **config), knobs, Workload(requests, rng.choice([None, 3, 30]))


def assert_the_same(config, knobs, workload, tolerance=1e-9):
    # Equal steps are taken together, at the middle one's time, which may pass an arrival by.
    cost = WITH_CONTEXT if workload.clients else COST
    jobs, preemptions, end = step_by_step(config, knobs, cost, workload)
    twin = Replayer(config, cost, workload).once(knobs, Slo())
    if preemptions and config.prefix_caching:  # what one leaves in the cache may be evicted a block later
        tolerance = max(tolerance, 0.02)
    latency, first_token, gap = twin.mean_seconds.values()
    assert latency == pytest.approx(fmean(job.stamps[-1] - job.arrival for job in jobs), rel=tolerance)
    assert first_token == pytest.approx(fmean(job.stamps[0] - job.arrival for job in jobs), rel=tolerance)
    assert gap == pytest.approx(
        fmean(b - a for job in jobs for a, b in pairwise(job.stamps)), rel=0.02 + tolerance
    )
    assert twin.preemptions == pytest.approx(preemptions, rel=5 * tolerance, abs=100 * tolerance)
    assert twin.tokens_per_second == pytest.approx(workload.output_tokens / end, rel=tolerance)


@pytest.mark.parametrize("seed", range(150))
def test_every_request_takes_as_long_under_any_settings(seed):
    rng = random.Random(seed)
    config, knobs, workload = any_case(
        rng,
        admission=rng.choice([Admission.MAX_UTILIZATION, *Admission]),
        swap=SwapConfig(rng.choice(list(Preemption)), 20),
        prefix_caching=rng.random() < 0.5,
    )
    assert_the_same(
        replace(config, chunked_prefill=knobs.max_num_batched_tokens < 512 or seed % 2), knobs, workload
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_sliding_window_frees_about_as_much_memory(seed):
    config, knobs, workload = any_case(random.Random(seed), window=64, prefix_caching=False)
    assert_the_same(config, knobs, workload, 0.02)


@pytest.mark.parametrize("seed", range(20))
def test_shared_prefixes_save_about_as_much(seed):
    """The twin caches a span whole or not at all, where the engine goes by single blocks."""
    rng = random.Random(seed)
    config, knobs, workload = any_case(rng)
    requests = [
        replace(
            each,
            prompt_tokens=192 + each.prompt_tokens // 3,
            prefix=(kind, 10 + kind, 20 + more),
            prefix_span=64,
        )
        for each in workload.requests
        for more in [rng.randrange(12)]
        for kind in [more % 3]
    ]
    roomy = replace(config, memory=replace(config.memory, total_bytes=rng.choice([150, 1000])))
    assert_the_same(
        roomy, replace(knobs, max_num_seqs=min(6, knobs.max_num_seqs)), Workload(requests, 4), 0.05
    )


def test_any_clock_can_time_the_steps_and_its_errors_are_raised():
    class Doubled:
        noise = request = 0

        def seconds(self, *shape):
            return 2 * COST.seconds(*shape)

    config, knobs, workload = any_case(random.Random(0))
    ours, theirs = (Replayer(config, clock, workload) for clock in (COST.slowed(2), Doubled()))
    assert theirs.once(knobs, Slo()).mean_seconds == pytest.approx(ours.once(knobs, Slo()).mean_seconds)
    Doubled.seconds = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        theirs.once(knobs, Slo())
