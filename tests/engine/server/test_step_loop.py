"""The scheduler with a model attached."""

import math
import random

import pytest

from setpoint_engine.core.config import Admission, Preemption
from setpoint_engine.core.knobs import Knobs
from testkit.engines.serving import generate, make_engine, output_of, run_until_idle, submit


@pytest.mark.parametrize(
    ("admission", "steps", "slots_used"),
    [(Admission.STATIC, 540, 0.417), (Admission.MAX_UTILIZATION, 255, 0.882)],
)
def test_twelve_requests_on_four_slots(tiny_model, admission, steps, slots_used):
    lengths = [240, 30, 90, 15, 60, 45, 20, 180, 25, 35, 120, 40]
    engine = make_engine(tiny_model, seqs=4, admission=admission)
    outputs, records = generate(engine, [{"prompt": "Hello", "max_tokens": length} for length in lengths])
    assert list(map(len, outputs)) == lengths
    assert len(records) == steps
    assert round(sum(record.sampled for record in records) / (4 * steps), 3) == slots_used


@pytest.mark.parametrize("preemption", Preemption)
@pytest.mark.parametrize("seed", range(3))
def test_tokens_equal_those_of_each_request_alone(tiny_model, preemption, seed):
    """Seeded sampling under random arrivals, cancellations and knob changes, in a pool that starts as NaN."""
    rng = random.Random(seed)
    shared = rng.choices(range(3, 250), k=24)
    requests = [
        {
            "prompt": shared[: rng.randint(0, 24)] + rng.choices(range(3, 250), k=rng.choice([1, 17, 30])),
            "max_tokens": rng.randint(1, 40),
            "temperature": rng.choice([0, 1.0]),
            "frequency_penalty": rng.choice([0, 0.5]),
            "n": rng.choice([1, 1, 3]),
            "seed": 7,
        }
        for _ in range(25)
    ]
    quiet = make_engine(tiny_model, seqs=1, prefix_caching=False)
    alone = [generation for fields in requests for generation in submit(quiet, **fields)]
    run_until_idle(quiet)

    busy = make_engine(tiny_model, block_size=4, max_blocks=40, preemption=preemption)
    busy.steps.runner.cache.tensor.fill_(math.nan)
    together, cancelled = [], set()
    for revision, fields in enumerate(requests):
        together += submit(busy, **fields)
        budget = rng.randint(8, 40)
        busy.steps.set_knobs(Knobs(rng.randint(3, 8), budget, rng.randint(1, budget), 0.9), revision)
        if rng.random() < 0.2:
            cancelled.add(victim := rng.choice(together))
            busy.steps.abort([victim.request.id])
        for _ in range(rng.randint(0, 8)):
            busy.steps.turn()
    run_until_idle(busy)

    assert any(generation.request.preemptions for generation in together)
    assert any(generation.request.cached_tokens for generation in together)
    for ours, theirs in zip(together, alone, strict=True):
        assert output_of(ours) == output_of(theirs)[: len(output_of(ours)) if ours in cancelled else None]
    assert busy.steps.scheduler.kv.pool.used == 0
