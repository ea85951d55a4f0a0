"""Spends each step's token budget closing the gap between tokens known and tokens computed.

Decodes go first, then running prefills, then admissions, and what is left goes to drafts of the tokens to
come. Chunking, prefix hits, resuming after preemption and speculation all follow from that one rule.
With `rationing`, lower classes of tenant come after the best one's prefills, and get only a ration.
"""

from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from operator import attrgetter

from setpoint_engine.core.config import Admission, SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.kv import KVCache, WindowedKVCache, cache_scope
from setpoint_engine.core.plan import Chunk, StepPlan
from setpoint_engine.core.rationing import Rationing
from setpoint_engine.core.request import Request, Stage
from setpoint_engine.core.waiting import WaitingQueue

# Long prompts halve the room until this share of the budget is left, so a few advance at once, not dozens.
SMALLEST_SPLIT = 1 / 8
_NONE: Mapping[int, int] = {}


class Scheduler:
    def __init__(self, config: SchedulerConfig, knobs: Knobs, rationing: Rationing | None = None) -> None:
        config.check(knobs)
        self.rationing = rationing
        self.config = config
        self.knobs = knobs
        blocks = config.memory.blocks(knobs)
        self.kv = WindowedKVCache(config, blocks, config.window) if config.window else KVCache(config, blocks)
        self.running: list[Request] = []  # best rank first
        self._waiting = WaitingQueue()
        self._unfinished: dict[int, Request] = {}
        self._arrivals = count()
        self._step = 0
        self._is_short_of_memory = False
        self._first_long_length = config.long_rope_after and config.long_rope_after + 1

    @property
    def num_waiting(self) -> int:
        return len(self._unfinished) - len(self.running)

    def set_knobs(self, knobs: Knobs) -> None:
        self.config.check(knobs)
        for request in self.running:
            request.block_ceiling = max(request.block_ceiling, self.kv.pool.limit)
        self.knobs = knobs
        self.kv.pool.limit = self.config.memory.blocks(knobs)

    def add(self, leader: Request, siblings: Sequence[Request] = ()) -> None:
        """Queues a request. Siblings have the same prompt, and wait for the leader to compute it."""
        self.config.check_fits(self.knobs, leader.prompt_length, leader.max_tokens)
        for request in (leader, *siblings):
            if self.config.prefix_caching or siblings:
                request.cache_scope = cache_scope(
                    request.cache_salt, None if self.config.prefix_caching else leader.id, request.adapter
                )
            if self._first_long_length and request.prompt_length >= self._first_long_length:
                self._take_long_rope(request)
            request.arrival_order = next(self._arrivals)
            request.stage = Stage.HELD
            self._unfinished[request.id] = request
            if self.rationing:
                self.rationing.presence.enter(request.tenant_class)
        leader.followers = list(siblings)
        self._enqueue(leader)

    def finish(self, request: Request) -> None:
        """Ends a request at any stage. Not to be called between `schedule` and `complete`."""
        if request.stage is Stage.RUNNING:
            self.running.remove(request)
        elif request.stage is Stage.WAITING:
            self._waiting.remove(request)
        request.stage = Stage.FINISHED
        if self._unfinished.pop(request.id, None) and self.rationing:
            self.rationing.presence.leave(request.tenant_class)
        self.kv.free(request)
        self._release_followers(request)

    def schedule(self) -> StepPlan:
        self._step += 1
        plan = StepPlan()
        self._displace(plan)
        self._make_room_to_grow(plan)
        if self.config.admission is Admission.STATIC and not self.running:
            for _ in self._admit(plan):
                pass
        if (rule := self.rationing) and rule.begin_step():
            leading = [request for request in self.running if not rule.yields(request)]
            self._schedule_decodes(leading, plan)
            self._schedule_prefills(leading, self._admit_leading(rule, plan), plan)
            self._schedule_yielding(rule, plan)
        else:
            self._schedule_decodes(self.running, plan)
            self._schedule_prefills(self.running, self._admit(plan), plan)
        self._schedule_lookahead(plan)
        if self._waiting and len(self.running) >= self.knobs.max_num_seqs:
            plan.held_by.add(Knob.SEQUENCES)
        self._is_short_of_memory = Knob.MEMORY in plan.held_by
        plan.give_back = self.kv.pool.trim()
        return plan

    def complete(
        self, plan: StepPlan, sampled: Mapping[int, int], accepted: Mapping[int, int] = _NONE
    ) -> None:
        """Takes in a step's tokens, by request id: so many of its drafts, and then the one that was sampled.

        Requests that reach their length finish.
        """
        for chunk in plan.chunks:
            request, end = self._unfinished[chunk.request_id], chunk.end - chunk.drafts
            if kept := accepted.get(request.id, 0):
                request.tokens += chunk.tokens[-chunk.drafts :][:kept]
            request.computed = end + kept
            if request.computed > request.most_computed:
                request.most_computed = request.computed
            self.kv.publish(request, since=chunk.start)
            if chunk.samples:
                request.tokens.append(sampled[request.id])
                if request.followers:
                    self._release_followers(request)
                if request.output_length >= request.max_tokens:
                    self.finish(request)
                elif len(request.tokens) == self._first_long_length:
                    self.running.remove(request)
                    self._take_long_rope(request)
                    self._enqueue(request)

    def _take_long_rope(self, request: Request) -> None:
        """Every key changes, so it starts again, and shares prefixes only with other long sequences."""
        self.kv.free(request)
        request.computed, request.block_hashes = 0, []
        request.rope_offset = self.config.long_rope_after or 0
        request.cache_scope = request.cache_scope and request.cache_scope + b"long"

    def _displace(self, plan: StepPlan) -> None:
        is_full = self._is_short_of_memory or len(self.running) >= self.knobs.max_num_seqs
        if is_full and self._waiting and self.running and self.config.admission is Admission.MAX_UTILIZATION:
            first = self._waiting.peek()
            if first.displaces and first.priority < self.running[-1].priority:
                self._preempt_last(plan)

    def _preempt_last(self, plan: StepPlan) -> None:
        victim = self.running[-1]
        self.running.remove(victim)
        victim.preemptions += 1
        self.kv.preempt(victim, plan)
        self._enqueue(victim)

    def _make_room_to_grow(self, plan: StepPlan) -> None:
        index = 0
        while index < len(self.running):
            if self.kv.try_grow(self.running[index]):
                index += 1
                continue
            self._preempt_last(plan)
            plan.held_by.add(Knob.MEMORY)

    def _schedule_decodes(self, running: Sequence[Request], plan: StepPlan) -> None:
        decodes = [request for request in running if request.is_decoding and not request.sits_out]
        if len(decodes) > self.knobs.max_num_batched_tokens:
            # The budget was cut below what is running. Taking turns keeps every stream moving.
            decodes = sorted(decodes, key=attrgetter("last_step"))[: self.knobs.max_num_batched_tokens]
        for request in decodes:
            self._grant_decode(request, plan)

    def _schedule_prefills(
        self, running: Sequence[Request], admitted: Iterator[Request], plan: StepPlan
    ) -> None:
        room = self.knobs.max_num_batched_tokens - plan.decodes
        # A step that had to preempt for memory has none to admit into.
        admits = self.config.admission is not Admission.STATIC and Knob.MEMORY not in plan.held_by
        prefills = [request for request in running if not request.is_decoding]
        if room and not prefills and not self._waiting:
            return
        candidates = chain(prefills, admitted if admits else ())

        grants: dict[Request, int] = {}
        while room and (request := next(candidates, None)):
            if not (tokens := self._first_grant(request, room)):
                plan.held_by.add(Knob.BUDGET)
                break
            grants[request] = tokens
            room -= tokens

        for request, tokens in grants.items():
            extra = min(room, max(0, min(request.gap, self.knobs.chunk_size) - tokens))
            room -= extra
            self._grant_prefill(request, tokens + extra, plan)
        if not room:
            plan.held_by.add(Knob.BUDGET)

    def _schedule_yielding(self, rule: Rationing, plan: StepPlan) -> None:
        left = rule.ration.tokens(plan.tokens)
        for request in rule.in_line(self.running):
            if left <= 0 or not (room := self.knobs.max_num_batched_tokens - plan.tokens):
                break
            if request.sits_out and request.is_decoding:
                continue
            if request.is_decoding:
                tokens = 1
                self._grant_decode(request, plan)
            elif tokens := self._first_grant(
                request, min(left, room) if self.config.chunked_prefill else room
            ):
                self._grant_prefill(request, tokens, plan)
            if tokens:
                rule.take_turn(request, tokens)
                left -= tokens

    def _schedule_lookahead(self, plan: StepPlan) -> None:
        if not (most := plan.decodes and self.knobs.num_speculative_tokens):
            return
        plan.lookahead = min(most, (self.knobs.max_num_batched_tokens - plan.tokens) // plan.decodes)
        for chunk in plan.chunks:
            if (request := self._unfinished[chunk.request_id]).is_decoding:
                chunk.lookahead = self.kv.room_ahead(request, min(plan.lookahead, self._most_ahead(request)))

    def _most_ahead(self, request: Request) -> int:
        """A step's last token is sampled, and may not pass the request's end or a change of RoPE."""
        if self.rationing and self.rationing.yields(request):
            return 0
        last = request.prompt_length + request.max_tokens
        if self._first_long_length and not request.rope_offset:
            last = min(last, self._first_long_length)
        return last - len(request.tokens) - 1

    def _first_grant(self, request: Request, room: int) -> int:
        if not self.config.chunked_prefill:
            return request.gap if request.gap <= room else 0
        budget = self.knobs.max_num_batched_tokens
        if request.gap > budget and room > budget * SMALLEST_SPLIT:
            # A long prompt leaves half the room to those behind it, and gets back what they don't use.
            room -= room // 2
        return min(request.gap, self.knobs.chunk_size, room)

    def _admit(self, plan: StepPlan) -> Iterator[Request]:
        """Lazy: a request is admitted only when the caller has room for it."""
        while self._waiting and len(self.running) < self.knobs.max_num_seqs:
            if not self.kv.try_admit(self._waiting.peek(), plan):
                plan.held_by.add(Knob.MEMORY)
                return
            request = self._waiting.pop()
            request.stage = Stage.RUNNING
            insort(self.running, request, key=Request.rank)
            plan.admitted += 1
            yield request

    def _admit_leading(self, rule: Rationing, plan: StepPlan) -> Iterator[Request]:
        """One that yields is admitted too, but gets its tokens later, from the ration."""
        for request in self._admit(plan):
            if not rule.yields(request):
                yield request
            elif not request.is_decoding and request.gap > 1:
                return  # one new prompt a step, so that the next can find it in the prefix cache

    def _grant_decode(self, request: Request, plan: StepPlan) -> None:
        self._grant(request, 1, plan)
        plan.decodes += 1
        plan.decode_context += len(request.tokens)

    def _grant_prefill(self, request: Request, tokens: int, plan: StepPlan) -> None:
        if tokens < request.gap and tokens == self.knobs.chunk_size:
            plan.held_by.add(Knob.CHUNK)
        self._grant(request, tokens, plan)
        plan.prefill_tokens += tokens
        plan.prefill_context += tokens * (2 * request.computed + tokens + 1) // 2

    def _grant(self, request: Request, tokens: int, plan: StepPlan) -> None:
        start, end = request.computed, request.computed + tokens
        request.last_step = self._step
        if request.most_computed > start:
            plan.recomputed_tokens += min(end, request.most_computed) - start
        new, samples = request.tokens[start:end], end == len(request.tokens)
        plan.chunks.append(
            Chunk(request.id, new, start, request.blocks, samples, request.adapter, request.rope_offset)
        )

    def _enqueue(self, request: Request) -> None:
        request.stage = Stage.WAITING
        self._waiting.push(request)

    def _release_followers(self, leader: Request) -> None:
        while leader.followers:
            if (follower := leader.followers.pop()).stage is Stage.HELD:
                self._enqueue(follower)
