"""A simulated deployment for the tuner's tests: the real scheduler, with a virtual clock for a model."""

import random
from collections import deque

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.records import StepRecord
from setpoint_engine.core.request import Stage
from setpoint_engine.core.scheduler import Scheduler
from setpoint_tuner.controller import decide
from setpoint_tuner.observation import Observation, Outcome, Replica, forget_old_steps
from setpoint_tuner.slo import judge, recent
from setpoint_tuner.state import TunerState
from tests.support.scheduling import new_request

NAME, URL = "engine-0", "http://engine-0"


class Plant:
    """Poisson arrivals at `rate`, or `clients` in a closed loop."""

    def __init__(
        self, policy, *, rate=None, clients=None, prompts=(8, 16), outputs=(32, 64), blocks=4000, seed=0
    ):
        self.policy, self.state, self.now = policy, None, 1e9
        self.rate, self.clients, self.prompts, self.outputs = rate, clients, prompts, outputs
        self.config = SchedulerConfig(MemoryPlan(blocks, 0, 0, 0, 1, 16), 1024, prefix_caching=False)
        self.ended, self.applied = [], []
        self.crashes_at = lambda knobs: False
        self.drops = lambda knobs, request: False
        self._rng, self._next_arrival, self._open, self._boots = random.Random(seed), self.now, {}, 0
        self._boot(policy.start)

    def run(self, seconds, *, until=lambda state: False):
        """A pass of the control loop every two seconds."""
        for _ in range(int(seconds / 2)):
            self.advance(2)
            self.decide(self.observe())
            if until(self.state):
                break
        return self.state

    def decide(self, observation):
        # Through JSON each time, as if the operator restarted between any two passes.
        saved = self.state and TunerState.model_validate_json(self.state.model_dump_json())
        self.state, actions = decide(saved, observation, self.now, self.policy)
        for action in actions:
            self.lease = action.lease
            if action.knobs != self.scheduler.knobs:
                self.scheduler.set_knobs(action.knobs)
                self.revision, self.since = self.revision + 1, self.now
                self.applied.append(action.knobs)
        return actions

    def observe(self):
        forget_old_steps(self.steps, self.now)
        knobs = self.scheduler.knobs
        replica = Replica(
            NAME,
            URL,
            str(self._boots),
            self.config,
            knobs,
            self.revision,
            self.since,
            self.lease,
            list(self.steps),
        )
        still_open = [self._outcome(request, None) for request in self._open]
        return Observation(frozenset([NAME]), [replica], self.ended[-1000:] + still_open)

    def verdict(self):
        return judge(
            recent(self.observe().outcomes, self.policy.slo, self.now), self.policy.slo, self.now
        ).verdict

    def advance(self, seconds):
        deadline = self.now + seconds
        while self.now < deadline:
            self._admit_arrivals()
            if self.crashes_at(self.scheduler.knobs):
                for request in list(self._open):
                    self._end(request, "failed")
                self._boot(self.state.knobs)
            elif not self._step():
                self.now = min(deadline, self._next_arrival) if self.rate else deadline

    def _boot(self, knobs):
        self.scheduler, self.steps = Scheduler(self.config, knobs), deque()
        self.revision, self.since, self.lease, self._boots = 0, self.now, None, self._boots + 1

    def _admit_arrivals(self):
        while self._next_arrival <= self.now if self.rate else len(self._open) < (self.clients or 0):
            request = new_request(self._rng.randint(*self.prompts), self._rng.randint(*self.outputs))
            self._open[request] = [self._next_arrival if self.rate else self.now]
            self._next_arrival += self._rng.expovariate(self.rate or 1)
            self.scheduler.add(request)

    def _step(self):
        scheduler = self.scheduler
        if not (plan := scheduler.schedule()).chunks:
            return False
        running, sampled = (
            list(scheduler.running),
            {chunk.request_id: 0 for chunk in plan.chunks if chunk.samples},
        )
        # Bound by memory for a few tokens, and by arithmetic beyond.
        seconds = max(0.02, 0.004 + 0.004 * plan.tokens + 0.001 * plan.decodes) * self._rng.lognormvariate(
            0, 0.1
        )
        counts = (
            plan.tokens - plan.decodes,
            plan.recomputed_tokens,
            plan.decodes,
            len(sampled),
            0,
            scheduler.kv.pool.used,
        )
        self.steps.append(
            StepRecord(
                self.now,
                seconds,
                self.revision,
                *counts,
                len(running),
                scheduler.num_waiting,
                plan.preemptions,
                tuple(plan.held_by),
            )
        )
        self.now += seconds
        scheduler.complete(plan, sampled)
        for request in running:
            if request.id in sampled:
                self._open[request].append(self.now)
                if request.stage is Stage.FINISHED:
                    self._end(request, "ok")
                elif self.drops(scheduler.knobs, request):
                    scheduler.finish(request)
                    self._end(request, "failed")
        return True

    def _end(self, request, ending):
        self.ended.append(self._outcome(request, ending))
        del self._open[request]

    def _outcome(self, request, ending):
        arrival, *times = self._open[request]
        gaps = [round(1000 * (times[i] - times[i - 1])) for i in range(1, len(times))] if ending else ()
        first, last = (times[0], times[-1]) if times else (None, None)
        return Outcome(arrival, self.now if ending else None, ending, URL, first, last, gaps)
