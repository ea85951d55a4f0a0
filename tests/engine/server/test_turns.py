"""Who goes next: in a step, on a worker, and for memory."""

import asyncio
from itertools import count
from types import SimpleNamespace

import pytest

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.rationing import LINGER_SECONDS, STEP_SHARE, Presence, Ration, Rationing
from setpoint_engine.core.request import Request, Stage
from setpoint_engine.core.scheduler import Scheduler
from setpoint_engine.server.sharing import workers
from setpoint_engine.server.sharing.caller import Caller
from setpoint_engine.server.sharing.gate import Gate
from testkit.engines.serving import make_engine, output_of, run_until_idle, submit

BEST, BATCH, OTHER_BATCH = Caller(True, "best", 0), Caller(True, "batch", 4), Caller(True, "other", 4)
FIXED_SECONDS, TOKEN_SECONDS = 0.010, 0.001


class Steps:
    """The scheduler, with a formula for a step's time."""

    def __init__(self):
        memory = MemoryPlan(
            total_bytes=1 << 30,
            fixed_bytes=0,
            bytes_per_step_token=0,
            bytes_per_sequence=0,
            bytes_per_block=1 << 14,
            block_size=16,
        )
        self.rationing = Rationing(lambda: self.now)
        self.scheduler = Scheduler(SchedulerConfig(memory, 4096), Knobs(), self.rationing)
        self.now, self.tokens, self._ids = 0.0, 0, count()

    def add(self, caller, prompt, output, n=1):
        tokens = [next(self._ids)] * prompt
        family = [
            Request(
                next(self._ids),
                list(tokens),
                output,
                caller.priority,
                displaces=True,
                tenant=caller.tenant,
                tenant_class=caller.rank,
            )
            for _ in range(n)
        ]
        self.scheduler.add(family[0], family[1:])
        return family[-1]

    def step(self):
        plan = self.scheduler.schedule()
        self.scheduler.complete(plan, {chunk.request_id: 1 for chunk in plan.chunks})
        self.rationing.observe_step(plan, seconds := FIXED_SECONDS + TOKEN_SECONDS * plan.tokens)
        self.now += seconds
        self.tokens += plan.tokens
        return plan

    def latency(self, caller):
        """Of a short request that arrives just as a step begins."""
        start = self.now
        if self.scheduler.num_waiting or self.scheduler.running:
            self.step()
        request = self.add(caller, 20, 8)
        while request.stage is not Stage.FINISHED:
            self.step()
        self.rationing.observe_answer(request, self.now - start)
        return self.now - start


@pytest.mark.parametrize(("prompts", "length", "n"), [(1, 8, 128), (40, 4000, 1), (200, 300, 4)])
def test_a_lower_class_slows_the_best_by_less_than_twice_and_still_moves(prompts, length, n):
    steps = Steps()
    quiet = steps.latency(BEST)
    for _ in range(prompts):
        steps.add(BATCH, length, 90, n)
    assert max(steps.latency(BEST) for _ in range(40)) < 2 * quiet
    assert steps.tokens > 2 * 41 * (20 + 8)


def test_once_the_best_class_has_left_steps_are_full_again():
    steps = Steps()
    steps.latency(BEST)
    steps.add(BATCH, 4000, 1)
    assert steps.step().tokens < 10
    steps.now += LINGER_SECONDS
    assert steps.step().tokens == Knobs().chunk_size


def test_tenants_that_yield_take_turns():
    steps = Steps()
    steps.add(BEST, 1, 4000)
    steps.add(BATCH, 1, 4000, n=32)
    for _ in range(50):
        steps.step()
    assert steps.latency(OTHER_BATCH) < 1


def test_yielding_changes_no_token(tiny_model):
    def outputs(caller):
        engine = make_engine(tiny_model, max_blocks=12)
        fields = {"prompt": ["a" * 70, "b" * 40], "n": 3, "temperature": 1, "seed": 1, "max_tokens": 20}
        generations = submit(engine, BEST, prompt="Hi", max_tokens=60) + submit(engine, caller, **fields)
        steps = run_until_idle(engine)
        return list(map(output_of, generations)), steps[0].prefill_tokens

    (together, all_at_once), (rationed, a_little) = outputs(BEST), outputs(BATCH)
    assert together == rationed and a_little < all_at_once


async def test_a_gate_goes_by_priority_then_by_turns_and_forgets_who_left():
    gate, order = Gate(1), []

    async def visit(caller):
        give_back = await gate.take(caller, 1)
        order.append(caller.tenant)
        await asyncio.sleep(0)
        give_back()

    give_back = await gate.take(BEST, 1)
    callers = (BATCH, BATCH, BATCH, OTHER_BATCH, OTHER_BATCH, OTHER_BATCH, BEST)
    tasks = [asyncio.create_task(visit(caller)) for caller in callers]
    await asyncio.sleep(0)
    tasks[3].cancel()
    give_back()
    await asyncio.wait(tasks)
    assert order == ["best", "batch", "other", "batch", "other", "batch"]


async def test_a_gate_keeps_room_from_no_better_class_and_half_from_no_tenant():
    gate = Gate(100)

    async def enters(caller, amount):
        task = asyncio.create_task(gate.take(caller, amount))
        await asyncio.sleep(0)
        return not task.cancel()

    claims = [(BATCH, 40), (BATCH, 40), (OTHER_BATCH, 70), (OTHER_BATCH, 60), (BEST, 500), (BEST, 1)]
    assert [await enters(*claim) for claim in claims] == [True, False, False, True, True, False]


@pytest.mark.parametrize(("caller", "rest"), [(BATCH, 9), (BEST, 1), (Caller(), 0)])
@pytest.mark.parametrize(("seconds", "used"), [(1, 1), (1, 8), (30, 1)], ids=["alone", "8 cores", "frozen"])
async def test_a_tenant_rests_in_proportion_to_its_work(monkeypatch, caller, rest, seconds, used):
    clock, present = SimpleNamespace(now=0.0, used=0.0), Presence(lambda: 0)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(workers, "asyncio", SimpleNamespace(sleep=sleep))
    present.enter(BEST.rank)
    turns = workers.Workers(1, present)
    async with turns.turn(caller, lambda: clock.used):
        clock.now, clock.used = seconds, used
    async with turns.turn(caller):
        assert clock.now - seconds == pytest.approx(rest, abs=0.25)


def test_costly_tokens_are_not_priced_as_the_cheap_ones_of_a_prompt_beside_them():
    ration, fixed, cheap, costly, stretches = Ration(), 0.01, 0.0002, 0.004, []
    for leading in [1, 40, *[40, 1, 1, 1] * 20]:
        taken = ration.tokens(leading) if len(stretches) >= 2 else 0
        alone = fixed + cheap * leading
        ration.observe_step(alone + costly * taken, leading + taken, taken)
        stretches.append(costly * taken / alone)
    assert sum(stretches[20:]) / len(stretches[20:]) == pytest.approx(STEP_SHARE, rel=0.25)
    assert max(stretches[20:]) < 2 * STEP_SHARE
