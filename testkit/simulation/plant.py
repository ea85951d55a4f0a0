"""A simulated deployment for the tuner: the real scheduler, step by step, with a virtual clock for a model.

It shares neither the twin's shortcuts nor its cost model.
"""

import math
import random
from collections import deque
from dataclasses import replace

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.lease import Lease
from setpoint_engine.core.memory import MemoryPlan
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.controller import SetKnobs, decide, follow_spec
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.observation import Observation, Outcome, Replica, forget_old_steps
from setpoint_tuner.state import TunerState
from setpoint_tuner.workload import Arrival
from testkit.simulation.engine import Engine
from testkit.simulation.pool import InstantPool

NAME, URL = "engine-0", "http://engine-0"
START, _OUTCOMES_KEPT = 1e9, 4096


class SmallCpu:
    """Bound by memory for a few tokens, and by arithmetic beyond."""

    noise, request = 0.1, 0

    def seconds(self, prefill_tokens, decodes, *_):
        return max(0.02, 0.004 + 0.004 * (prefill_tokens + decodes) + 0.001 * decodes)


class Member:
    """One of the plant's engines, with the faults that the plant is set to have."""

    def __init__(self, plant, index):
        self.plant, self.name, self.now, self.boots = plant, f"engine-{index}", plant.now, 0
        self.url = f"http://{self.name}"
        self.boot(plant.policy.start)

    @property
    def open(self):
        return self.engine.jobs

    @property
    def knobs(self):
        return self.engine.in_force.current

    def boot(self, knobs):
        plant = self.plant
        self.engine = Engine(plant.config, knobs, plant.clock, plant.rng, self.now, plant.drafter)
        self.steps, self.boots = deque(), self.boots + 1

    def set_knobs(self, action):
        self.plant.applied += [action.knobs] * (action.knobs != self.knobs)
        self.engine.set_knobs(action.knobs, action.lease and Lease(action.lease, math.inf), self.plant.now)

    def as_replica(self):
        forget_old_steps(self.steps, self.now)
        in_force = self.engine.in_force
        state = (
            in_force.current,
            in_force.revision,
            in_force.revision_start,
            in_force.lease,
            list(self.steps),
        )
        return Replica(self.name, self.url, f"{self.name}/{self.boots}", self.plant.config, *state)

    def add(self, what, arrival):
        self.now = max(self.now, arrival)
        self.engine.add(what, arrival)

    def step(self):
        plant, engine, knobs = self.plant, self.engine, self.knobs
        if plant.crashes_at(knobs):
            plant.ended += [self.outcome(job, "failed") for job in self.open.values()]
            self.boot(plant.state.knobs)
            return
        record = engine.begin(self.now, plant.slowness(self.now, knobs))
        self.steps.append(replace(record, out_of_memory=True) if plant.runs_out_at(knobs) else record)
        self.now += record.seconds
        for job in engine.complete():
            if job.is_done:
                plant.ended.append(self.outcome(job, "ok"))
            elif plant.drops(knobs, job.request):
                engine.drop(job)
                plant.ended.append(self.outcome(job, "failed"))

    def outcome(self, job, ending=None):
        request, (first, last) = job.request, (job.stamps[0], job.stamps[-1]) if job.stamps else (None, None)
        if not ending:
            return Outcome(job.arrival, None, None, self.url, first, last, dispatch=job.arrival)
        lengths = (request.prompt_length, request.output_length, request.cached_tokens or 0)
        return Outcome(
            job.arrival,
            self.now,
            ending,
            self.url,
            first,
            last,
            job.gaps_ms,
            job.arrival,
            True,
            *lengths,
            prefixes=self.engine.prefixes_of(job),
        )


class Plant:
    """Poisson arrivals at `rate`, `clients` in a closed loop, or the `traffic` given.

    `traffic` yields each Arrival with the pause before it.
    """

    def __init__(
        self,
        policy,
        *,
        rate=None,
        clients=None,
        prompts=(8, 16),
        outputs=(32, 64),
        blocks=4000,
        seed=0,
        replicas=1,
        traffic=None,
        config=None,
        clock=None,
        start=START,
        drafter=None,
    ):
        self.policy, self.state, self.now = policy, None, start
        self.rate, self.clients, self.prompts, self.outputs = rate, clients, prompts, outputs
        self.config = config or SchedulerConfig(
            MemoryPlan(blocks, 0, 0, 0, 1, 16), 1024, prefix_caching=False
        )
        self.clock, self.rng = clock or SmallCpu(), random.Random(seed)
        self.ended, self.applied, self.drafter = [], [], drafter
        self.crashes_at = self.runs_out_at = lambda knobs: False
        self.slowness = lambda now, knobs: 1
        self.drops = lambda knobs, request: False
        self.engines = [Member(self, index) for index in range(replicas)]
        self.pool = InstantPool(lambda: self.now)
        self.advisor, self._verdicts = Advisor(self.pool), {}
        self._traffic = traffic or self._poisson()
        self._next, self._due = next(self._traffic), start

    def run(self, seconds, *, until=lambda state: False):
        """A pass of the control loop every two seconds."""
        for _ in range(int(seconds / 2)):
            self.advance(2)
            self.decide(self.observe())
            if until(self.state):
                break
        return self.state

    def decide(self, observation, advice=None):
        """Returns the knobs that were set. `advice` takes the place of the twin's."""
        # Through JSON each time, as if the operator restarted between any two passes.
        saved = self.state and TunerState.model_validate_json(self.state.model_dump_json())
        saved, seen = follow_spec(saved, self.policy, self.now), self.assess(observation)
        advice = advice or self.advisor.answer(saved, seen)
        self.state, actions = decide(
            saved, observation, self.now, self.policy, advice=advice, assessment=seen
        )
        self._verdicts = {name: each.verdict for name, each in seen.judgement.readings.items()}
        for action in actions:
            if isinstance(action, SetKnobs):
                next(each for each in self.engines if each.url == action.url).set_knobs(action)
            else:
                self.advisor.ask(action, self.state, seen, self.policy)
        return [each for each in actions if isinstance(each, SetKnobs)]

    def observe(self):
        still_open = [each.outcome(job) for each in self.engines for job in each.open.values()]
        names, replicas = (
            frozenset(each.name for each in self.engines),
            [e.as_replica() for e in self.engines],
        )
        return Observation(names, replicas, self.ended[-_OUTCOMES_KEPT:] + still_open)

    def assess(self, observation=None):
        observation = observation or self.observe()
        return Assessment.of(self.state, observation, self.policy.slo, self.now, self._verdicts)

    def verdict(self):
        return self.assess().judgement.verdict

    def advance(self, seconds):
        deadline = self.now + seconds
        while True:
            busy = min((each for each in self.engines if each.open), key=lambda each: each.now, default=None)
            moment = max(self.now, min(busy.now if busy else math.inf, self._next_arrival()))
            if moment >= deadline:
                self.now = moment if busy and moment == busy.now and len(self.engines) == 1 else deadline
                return
            self.now = moment
            if self._next_arrival() <= moment:
                self._send()
            else:
                busy.step()

    def _next_arrival(self):
        if self.clients is None:
            return self._due
        is_short = sum(len(engine.open) for engine in self.engines) < self.clients
        return max(self.now, self.ended[-1].end if self.ended else 0) if is_short else math.inf

    def _send(self):
        engine = min(self.engines, key=lambda each: (len(each.open), self.rng.random()))
        engine.add(self._next, self._due if self.clients is None else self.now)
        self._next = next(self._traffic)
        self._due += self._next.arrival

    def _poisson(self):
        while True:
            lengths = self.rng.randint(*self.prompts), self.rng.randint(*self.outputs)
            yield Arrival(self.rng.expovariate(self.rate or 1), *lengths)
