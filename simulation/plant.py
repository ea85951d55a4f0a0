"""A simulated deployment for the tuner: the real scheduler, step by step, with a virtual clock for a model.

It shares neither the twin's shortcuts nor its cost model.
"""

import math
import random
from array import array
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count, pairwise

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.records import DraftRecord, StepRecord
from setpoint_engine.core.request import Request, Stage
from setpoint_engine.core.scheduler import Scheduler
from setpoint_tuner.controller import decide
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.observation import Observation, Outcome, Replica, forget_old_steps
from setpoint_tuner.slo import judge, recent
from setpoint_tuner.state import TunerState
from setpoint_tuner.twin.replica import name_blocks
from setpoint_tuner.workload import Arrival

NAME, URL = "engine-0", "http://engine-0"
START, SEARCH_SECONDS = 1e9, 10


class SmallCpu:
    """Bound by memory for a few tokens, and by arithmetic beyond."""

    noise, request = 0.1, 0

    def seconds(self, prefill_tokens, decodes, *_):
        return max(0.02, 0.004 + 0.004 * (prefill_tokens + decodes) + 0.001 * decodes)


@dataclass
class Drafter:
    acceptance: float  # of each drafted token, for the average request
    seconds: float = 0.0  # for each place ahead

    def draft(self, plan, rng):
        """Returns how many of each request's drafts hold, and the seconds that it took."""
        accepted = {}
        for chunk in plan.chunks:
            chance = self.acceptance ** (0.5, 1, 1.5)[chunk.request_id % 3]  # some texts are easier
            holds = [rng.random() < chance for _ in range(chunk.lookahead)]
            accepted[chunk.request_id] = [*holds, False].index(False)
            for _ in holds:
                plan.add_draft(chunk, 0)
        return accepted, self.seconds * plan.lookahead


class Engine:
    def __init__(self, plant, index):
        self.plant, self.name, self.now, self.boots = plant, f"engine-{index}", plant.now, 0
        self.url, self.open = f"http://{self.name}", {}
        self.boot(plant.policy.start)

    def boot(self, knobs):
        self.scheduler, self.steps = Scheduler(self.plant.config, knobs), deque()
        self.revision, self.since, self.lease, self.boots = 0, self.now, None, self.boots + 1

    def set_knobs(self, action):
        self.lease = action.lease
        if action.knobs != self.scheduler.knobs:
            self.scheduler.set_knobs(action.knobs)
            self.revision, self.since = self.revision + 1, self.plant.now
            self.plant.applied.append(action.knobs)

    def as_replica(self):
        forget_old_steps(self.steps, self.now)
        state = (self.scheduler.knobs, self.revision, self.since, self.lease, list(self.steps))
        return Replica(self.name, self.url, f"{self.name}/{self.boots}", self.plant.config, *state)

    def add(self, what, arrival):
        request = Request(next(self.plant.ids), [0] * what.prompt_tokens, what.output_tokens)
        if self.plant.config.prefix_caching:
            request.block_hashes = name_blocks(what, request.id, self.plant.config.memory.block_size)
        self.now = max(self.now, arrival)
        self.open[request.id] = (request, [arrival])
        self.scheduler.add(request)

    def step(self):
        plant, scheduler = self.plant, self.scheduler
        if plant.crashes_at(scheduler.knobs):
            for request, _ in list(self.open.values()):
                self.end(request, "failed")
            return self.boot(plant.state.knobs)
        plan = scheduler.schedule()
        sampled = {chunk.request_id: 0 for chunk in plan.chunks if chunk.samples}
        accepted, drafting = plant.drafter.draft(plan, plant.rng) if plan.lookahead else ({}, 0)
        rows = (plan.decodes + plan.drafts, len(sampled) + plan.drafts)
        shape = (plan.prefill_tokens, *rows, plan.prefill_context, plan.decode_context)
        jitter = plant.rng.lognormvariate(-(plant.clock.noise**2) / 2, plant.clock.noise)
        seconds = plant.clock.seconds(*shape) * jitter * plant.slowness(self.now, scheduler.knobs) + drafting
        output = len(sampled) + sum(accepted.values())
        self.steps.append(
            StepRecord(
                *(
                    self.now,
                    seconds,
                    self.revision,
                    plan.prefill_tokens,
                    plan.recomputed_tokens,
                    plan.decodes,
                ),
                *(output, plan.prefill_context + plan.decode_context, scheduler.kv.pool.used),
                *(len(scheduler.running), scheduler.num_waiting, plan.preemptions, tuple(plan.held_by)),
                decode_context=plan.decode_context,
                out_of_memory=plant.runs_out_at(scheduler.knobs),
                drafts=DraftRecord.of(plan, accepted, drafting)
                if scheduler.knobs.num_speculative_tokens
                else None,
            )
        )
        self.now += seconds
        scheduler.complete(plan, sampled, accepted)
        for request_id in sampled:
            request, times = self.open[request_id]
            times += [self.now] * (1 + accepted.get(request_id, 0))
            if request.stage is Stage.FINISHED:
                self.end(request, "ok")
            elif plant.drops and plant.drops(scheduler.knobs, request):
                scheduler.finish(request)
                self.end(request, "failed")
        return None

    def end(self, request, ending):
        self.plant.ended.append(self.outcome(request, ending))
        del self.open[request.id]

    def outcome(self, request, ending=None):
        times = self.open[request.id][1]
        first, last = (times[1], times[-1]) if len(times) > 1 else (None, None)
        if not ending:
            return Outcome(times[0], None, None, self.url, first, last)
        gaps = array("f", (round(1000 * (later - earlier)) for earlier, later in pairwise(times[1:])))
        lengths = (request.prompt_length, request.output_length, request.cached_tokens or 0)
        return Outcome(times[0], self.now, ending, self.url, first, last, gaps, times[0], True, *lengths)


class Plant:
    """Poisson arrivals at `rate`, `clients` in a closed loop, or the `traffic` given.

    `traffic` yields each Arrival with the pause before it. Without `twin`, the tuner has no advisor, and
    waits for the twin's answers.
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
        twin=True,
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
        self.clock, self.rng, self.ids = clock or SmallCpu(), random.Random(seed), count()
        self.ended, self.applied, self.drafter = [], [], drafter
        self.crashes_at = self.runs_out_at = lambda knobs: False
        self.slowness = lambda now, knobs: 1
        self.drops = self.propose = None
        self.engines = [Engine(self, index) for index in range(replicas)]
        self.advisor, self._searches = Advisor(self) if twin else None, []
        self._traffic = traffic or self._poisson()
        self._next, self._due = next(self._traffic), start

    @property
    def scheduler(self):
        return self.engines[0].scheduler

    def run(self, seconds, *, until=lambda state: False):
        """A pass of the control loop every two seconds."""
        for _ in range(int(seconds / 2)):
            self.advance(2)
            self.decide(self.observe())
            if until(self.state):
                break
        return self.state

    def submit(self, function, *arguments):
        """The advisor's pool. An answer takes a while of virtual time."""
        self._searches.append((self.now + SEARCH_SECONDS, future := Future(), function(*arguments)))
        return future

    def decide(self, observation):
        while self._searches and self._searches[0][0] <= self.now:
            _, future, answer = self._searches.pop(0)
            future.set_result(answer)
        # Through JSON each time, as if the operator restarted between any two passes.
        saved = self.state and TunerState.model_validate_json(self.state.model_dump_json())
        advice = saved and self.advisor and self.advisor.advise(saved, observation, self.policy, self.now)
        self.state, actions = decide(saved, observation, self.now, self.policy, self.propose, advice=advice)
        for action in actions:
            next(engine for engine in self.engines if engine.url == action.url).set_knobs(action)
        return actions

    def observe(self):
        still_open = [
            engine.outcome(request) for engine in self.engines for request, _ in engine.open.values()
        ]
        names = frozenset(engine.name for engine in self.engines)
        return Observation(
            names, [each.as_replica() for each in self.engines], self.ended[-1500:] + still_open
        )

    def verdict(self):
        slo = self.policy.slo
        return judge(recent(self.observe().outcomes, slo, self.now), slo, self.now).verdict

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
