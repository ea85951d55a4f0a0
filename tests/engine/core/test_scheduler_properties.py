"""Random arrivals, cancellations and knob changes, against a stand-in for the KV memory."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from setpoint_engine.core.config import Admission, Preemption, SwapConfig
from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.request import Stage
from tests.support.scheduling import make_scheduler, new_request

BLOCKS, LONGEST = 24, 64


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        admission=st.sampled_from([Admission.MAX_UTILIZATION, *Admission]),
        preemption=st.sampled_from(Preemption),
        block_size=st.sampled_from([1, 2, 4]),
        prefix_caching=st.booleans(),
        chunked=st.sampled_from([True, True, False]),
        window=st.sampled_from([None, None, 1, 3, 6]),
        long_rope_after=st.sampled_from([None, None, 7]),
    )
    def start(self, admission, preemption, block_size, prefix_caching, chunked, window, long_rope_after):
        self.scheduler = make_scheduler(
            blocks=BLOCKS,
            block_size=block_size,
            max_model_len=LONGEST,
            admission=admission,
            swap=SwapConfig(preemption, 12, 1.5),
            prefix_caching=prefix_caching,
            chunked_prefill=chunked,
            window=window,
            long_rope_after=long_rope_after,
        )
        self.block_size, self.requests, self.cancelled = block_size, {}, set()
        # Each slot holds the whole prefix that its keys were computed from, as real keys do.
        self.memory, self.swap = {}, {}

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=16),
        max_tokens=st.integers(1, 24),
        n=st.integers(1, 3),
        priority=st.integers(0, 2),
        salt=st.sampled_from(["", "a"]),
        adapter=st.sampled_from([0, 0, 1, 2]),
    )
    def arrive(self, prompt, max_tokens, n, priority, salt, adapter):
        family = [
            new_request(prompt, max_tokens, priority=priority, cache_salt=salt, adapter=adapter)
            for _ in range(n)
        ]
        try:
            self.scheduler.add(family[0], family[1:])
        except RequestError:
            assert len(prompt) + max_tokens > self.scheduler.kv.pool.limit * self.block_size
        else:
            self.requests |= {request.id: request for request in family}

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def cancel(self, data):
        request = list(self.requests.values())[data.draw(st.integers(0, len(self.requests) - 1))]
        self.scheduler.finish(request)
        self.cancelled.add(request.id)

    @rule(
        seqs=st.integers(1, 8),
        spare=st.integers(0, 12),
        chunk=st.integers(1, 20),
        memory=st.floats(0.1, 1),
        drafts=st.sampled_from([None, 0, 1, 5]),
    )
    def turn_knobs(self, seqs, spare, chunk, memory, drafts):
        budget = seqs + spare + (0 if self.scheduler.config.chunked_prefill else LONGEST)
        self.scheduler.set_knobs(Knobs(seqs, budget, min(chunk, budget), memory, drafts))

    @rule(times=st.integers(1, 8))
    def steps(self, times):
        for _ in range(times):
            self.step()

    def step(self):
        scheduler, knobs = self.scheduler, self.scheduler.knobs
        running, pool = len(scheduler.running), scheduler.kv.pool
        plan = scheduler.schedule()
        for chunk in plan.chunks:
            for _ in range(chunk.lookahead):
                plan.add_draft(chunk, chunk.end % 3 % 2)
        assert plan.tokens <= knobs.max_num_batched_tokens
        assert len(scheduler.running) <= max(running, knobs.max_num_seqs)
        assert pool.used <= BLOCKS and pool.resident <= max(pool.limit, pool.used)
        assert plan.chunks or not (scheduler.running or scheduler.num_waiting), "it is idle with work to do"
        assert not plan.preemptions or scheduler.config.admission is Admission.MAX_UTILIZATION

        for block, spare in plan.swap_out:
            self.swap[spare] = dict(self.memory[block])
        for block in plan.give_back:
            self.memory.pop(block, None)
        for spare, block in plan.swap_in:
            self.memory[block] = dict(self.swap[spare])
        for chunk in plan.chunks:
            assert len(chunk.tokens) - chunk.drafts <= (
                knobs.chunk_size if scheduler.config.chunked_prefill else LONGEST
            )
            self.write(chunk)
        for chunk in plan.chunks:
            self.read(chunk)
        scheduler.complete(
            plan,
            {chunk.request_id: chunk.end % 2 for chunk in plan.chunks},
            {chunk.request_id: chunk.start % (chunk.drafts + 1) for chunk in plan.chunks},
        )
        return plan

    def write(self, chunk):
        request = self.requests[chunk.request_id]
        for position in range(chunk.start, chunk.end):
            block = chunk.blocks[position // self.block_size]
            assert block < BLOCKS and self.scheduler.kv.pool.references(block) == 1, (
                "it writes to a shared block"
            )
            slots = self.memory.setdefault(block, {})
            slots[position % self.block_size] = (
                request.cache_salt,
                chunk.adapter,
                chunk.rope_offset,
                [*request.tokens[: chunk.start], *chunk.tokens][: position + 1],
            )

    def read(self, chunk):
        request = self.requests[chunk.request_id]
        assert all(map(self.scheduler.kv.pool.references, chunk.blocks)), "its table names a free block"
        after = self.scheduler.config.long_rope_after or LONGEST
        rope_offset = after if len(request.tokens) > after else 0
        assert rope_offset or chunk.end <= after, "a draft crosses to the other RoPE"
        oldest = max(0, chunk.start + 1 - (self.scheduler.config.window or LONGEST))
        for position in range(oldest, chunk.end - chunk.drafts):
            found = self.memory[chunk.blocks[position // self.block_size]][position % self.block_size]
            assert found == (request.cache_salt, request.adapter, rope_offset, request.tokens[: position + 1])

    @invariant()
    def every_block_is_accounted_for(self):
        kv = self.scheduler.kv
        tables = {
            kv.pool: [request.blocks[request.first_block :] for request in self.requests.values()],
            kv.swap_pool: [request.swapped_blocks for request in self.requests.values()],
        }
        for pool, lists in tables.items():
            held = Counter(block for blocks in lists for block in blocks)
            assert pool.used == len(held)
            assert all(pool.references(block) == holders for block, holders in held.items())
        assert kv.swap_pool.used <= kv.swap_pool.limit

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        assert any(not self.step().chunks for _ in range(20_000)), "it never finishes"
        for request in self.requests.values():
            assert request.stage is Stage.FINISHED
            assert request.id in self.cancelled or request.output_length == request.max_tokens
        assert self.scheduler.kv.pool.used == self.scheduler.kv.swap_pool.used == 0


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=200, stateful_step_count=40)
