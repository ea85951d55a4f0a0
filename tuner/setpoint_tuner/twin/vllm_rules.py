"""vLLM's scheduling rules, where they differ from the bundled engine's.

It admits a prompt that would fit, but takes blocks a chunk at a time, so a prefill can run short. A long
prompt leaves no room to those behind it. It serves requests in the order admitted, which at steady knobs
gives each decode its token too: one was admitted only if those before it left some of the budget.
"""

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.kv import KVCache
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.request import Request
from setpoint_tuner.twin.planning_ahead import AheadScheduler


class _ChunkwiseCache(KVCache):
    def _tokens_to_reserve(self, request: Request) -> int:
        return request.computed

    def try_hold(self, request: Request, tokens: int) -> bool:
        needed = self._blocks_for(tokens) - len(request.blocks)
        # vLLM starts only if the longest request fits, so a lone one always does.
        if needed > 0 and self.pool.used + needed > max(self.pool.limit, len(request.blocks) + needed):
            return False
        request.blocks += [self.pool.allocate() for _ in range(needed)]
        return True


class VllmScheduler(AheadScheduler):
    kv: _ChunkwiseCache

    def __init__(self, config: SchedulerConfig, knobs: Knobs) -> None:
        super().__init__(config, knobs)
        self.kv = _ChunkwiseCache(config, config.memory.blocks(knobs))
        self._grants: dict[Request, int] = {}
        self._unheard_endings: list[Request] = []  # it hears of those a step later too

    def repeats(self, plan: StepPlan) -> int:
        if plan.admitted or plan.preemptions or self._has_news:
            return 1
        steps = self._steps_until_due()
        for request, size in self._grants.items():
            kv_slots = len(request.blocks) * self.config.memory.block_size - request.computed
            steps = min(steps, (request.gap - 1) // size, kv_slots // size)
        return max(1, steps)

    def finish(self, request: Request) -> None:
        blocks, request.blocks = request.blocks, []
        super().finish(request)
        request.blocks = blocks
        self._unheard_endings.append(request)

    def _catch_up(self) -> bool:
        had_news = bool(self._unheard_endings)
        while self._unheard_endings:
            self.kv.free(self._unheard_endings.pop())
        return super()._catch_up() or had_news

    def _make_room_to_grow(self, plan: StepPlan) -> None:
        self._grants, index = {}, 0
        prefills = sum([not request.is_decoding for request in self._stepping])
        room = self.knobs.max_num_batched_tokens - len(self.running) + prefills
        while index < len(self._stepping):
            request = self._stepping[index]
            tokens = 1 if request.is_decoding else self._first_grant(request, room)
            if not self.kv.try_hold(request, request.computed + tokens):
                self._preempt_last(plan)
                plan.held_by.add(Knob.MEMORY)
                continue
            if tokens and not request.is_decoding:
                self._grants[request], room = tokens, room - tokens
            index += 1

    def _schedule_prefills(self, plan: StepPlan) -> None:
        room = self.knobs.max_num_batched_tokens - plan.decodes - sum(self._grants.values())
        while room and self._waiting and not plan.preemptions and self._seats_taken < self.knobs.max_num_seqs:
            if not self._first_grant(self._waiting.peek(), room) or not (
                request := next(self._admit(plan), None)
            ):
                break
            self._grants[request] = tokens = self._first_grant(request, room)
            self.kv.try_hold(request, request.computed + tokens)
            room -= tokens
        for request, tokens in self._grants.items():
            self._grant_prefill(request, tokens, plan)

    @property
    def _seats_taken(self) -> int:
        return len(self.running) + len(self._unheard_endings)

    def _first_grant(self, request: Request, room: int) -> int:
        if not self.config.chunked_prefill:
            return request.gap if request.gap <= room else 0
        is_whole = self._seats_taken + len(self._waiting) == 1 and not self.config.chunks_lone_prompts
        return min(request.gap, room, room if is_whole else self.knobs.chunk_size)
