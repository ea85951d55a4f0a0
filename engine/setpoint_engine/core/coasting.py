"""The scheduler for a caller that reads no tokens, such as a simulation.

Every decision is the engine's own. But between two blocks a decode needs none, so here it coasts: steps
count it without looking at it, and it is brought up to date when it next needs a block or ends.
"""

import math
import sys
from bisect import insort
from heapq import heappop, heappush

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.request import Request, Stage
from setpoint_engine.core.scheduler import Scheduler


class CoastingScheduler(Scheduler):
    """A plan counts the decodes that coast, but has no chunks for them."""

    def __init__(self, config: SchedulerConfig, knobs: Knobs) -> None:
        super().__init__(config, knobs)
        self.steps_done = 0  # in tokens of one decode, which are more than the steps if drafts are accepted
        self.pace = 1.0  # those tokens in a step, for the caller to set
        self._part_done = 0.0
        self._stepping = []
        self._coasting_since: dict[Request, int] = {}
        self._due: list[tuple[int, int, int, Request]] = []  # a heap of (step, id, coasting since, request)
        self._coasting_context = 0

    def repeats(self, plan: StepPlan) -> int:
        """For how many steps in a row the plan would stay as it is, if nothing arrived."""
        if plan.admitted or plan.preemptions:
            return 1
        steps, budget = self._steps_until_due(), self.knobs.max_num_batched_tokens
        for chunk in plan.chunks:
            # A grant changes when the gap falls to the budget, and again for the last chunk.
            gap, size = self._unfinished[chunk.request_id].gap, len(chunk.tokens)
            steps = min(steps, -((budget - gap) // size) if gap > budget else (gap - 1) // size)
        return max(1, steps)

    def run(self, plan: StepPlan, steps: int) -> list[Request]:
        """Completes the plan this many times over. Returns the requests that ended."""
        ended = []
        if plan.chunks:
            requests = [self._unfinished[chunk.request_id] for chunk in plan.chunks]
            for chunk in plan.chunks:
                chunk.tokens = range(steps * len(chunk.tokens))
            self.complete(plan, {request.id: 0 for request in requests})
            ended = [request for request in requests if request.stage is Stage.FINISHED]

        self._step += steps - 1
        tokens, self._part_done = divmod(self._part_done + steps * self.pace, 1)
        self.steps_done += int(tokens)
        self._coasting_context += int(tokens) * len(self._coasting_since)
        while self._due and self._due[0][0] <= self.steps_done:
            due, _, since, request = heappop(self._due)
            if self._coasting_since.get(request) == since:
                self._wake(request, overshot=self.steps_done - due)
                if request.output_length >= request.max_tokens:
                    self.finish(request)
                    ended.append(request)
        return ended

    def _steps_until_due(self) -> int:
        if not self._due:
            return sys.maxsize
        return math.ceil((self._due[0][0] - self.steps_done - self._part_done) / self.pace)

    def _schedule_decodes(self, plan: StepPlan) -> None:
        if len(self.running) > self.knobs.max_num_batched_tokens:  # they must take turns
            for request in list(self._coasting_since):
                self._wake(request)
            super()._schedule_decodes(plan)
            return
        for request in [request for request in self._stepping if request.is_decoding]:
            self._coast(request)
        plan.decodes, plan.decode_context = len(self._coasting_since), self._coasting_context

    def _coast(self, request: Request) -> None:
        free_slots = len(request.blocks) * self.config.memory.block_size - request.computed
        due = self.steps_done + min(free_slots, request.max_tokens - request.output_length)
        heappush(self._due, (due, request.id, self.steps_done, request))
        self._stepping.remove(request)
        self._coasting_since[request] = self.steps_done
        self._coasting_context += len(request.tokens)

    def _wake(self, request: Request, overshot: int = 0) -> None:
        steps, before = self.steps_done - overshot - self._coasting_since.pop(request), request.computed
        request.tokens += [0] * steps
        request.computed += steps
        request.most_computed = max(request.most_computed, request.computed)
        request.last_step = self._step
        self.kv.publish(request, since=before)
        self._coasting_context -= len(request.tokens) + overshot
        insort(self._stepping, request, key=Request.rank)

    def _start(self, request: Request) -> None:
        super()._start(request)
        insort(self._stepping, request, key=Request.rank)

    def _stop(self, request: Request) -> None:
        if request in self._coasting_since:
            self._wake(request)
        self._stepping.remove(request)
        super()._stop(request)
