"""The scheduler that the twin runs must do, step for step, what the engine's does."""

import random

import pytest

from setpoint_engine.core.coasting import CoastingScheduler
from setpoint_engine.core.config import Admission, Preemption, SwapConfig
from setpoint_engine.core.request import Stage
from tests.support.scheduling import make_scheduler, new_request, step


def summary(plan, lap=0):
    prefill_growth = sum(len(chunk.tokens) ** 2 for chunk in plan.chunks) if lap else 0
    contexts = (plan.prefill_context + lap * prefill_growth, plan.decode_context + lap * plan.decodes)
    return plan.prefill_tokens, plan.decodes, plan.preemptions, *contexts


@pytest.mark.parametrize("seed", range(40))
def test_every_step_and_every_ending_is_the_same(seed):
    rng = random.Random(seed)
    plain = make_scheduler(
        blocks=rng.choice([30, 60, 1000]),
        block_size=16,
        budget=(budget := rng.choice([8, 24, 100, 512])),
        seqs=rng.randint(1, min(budget, 20)),
        chunk=rng.randint(4, budget),
        admission=rng.choice(list(Admission)),
        swap=SwapConfig(rng.choice(list(Preemption)), 20, 1),
        prefix_caching=False,
    )
    coasting = CoastingScheduler(plain.config, plain.knobs)
    arrivals = sorted((rng.randrange(600), rng.randint(1, 300), rng.randint(1, 150)) for _ in range(40))
    twins, now, calls = {}, 0, 0
    while arrivals or twins:
        while arrivals and (arrivals[0][0] <= now or not twins):
            _, *lengths = arrivals.pop(0)
            twin, real = new_request(*lengths), new_request(*lengths)
            twins[twin] = real
            plain.add(real)
            coasting.add(twin)
        plan = coasting.schedule()
        steps = min(coasting.repeats(plan), max(1, arrivals[0][0] - now) if arrivals else 10**6)
        assert [summary(step(plain)) for _ in range(steps)] == [summary(plan, lap) for lap in range(steps)]
        ended = coasting.run(plan, steps)
        assert set(ended) == {twin for twin, real in twins.items() if real.stage is Stage.FINISHED}
        twins = {twin: real for twin, real in twins.items() if twin not in ended}
        now, calls = now + steps, calls + 1
    assert calls < now and coasting.kv.pool.used == 0
