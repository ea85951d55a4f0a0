import pytest

from setpoint_engine.core.config import Admission, Preemption, SwapConfig
from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.knobs import Knob
from setpoint_engine.core.request import Stage
from setpoint_engine.core.waiting import MAX_OVERTAKES
from tests.support.scheduling import add, drain, grants, make_scheduler, new_request, step


def turn(scheduler, **knobs):
    scheduler.set_knobs(scheduler.knobs.updated(knobs))


def test_decodes_go_first_and_a_prefill_takes_the_rest():
    scheduler = make_scheduler(budget=16)
    streams = [add(scheduler, 2) for _ in range(3)]
    step(scheduler)
    long = add(scheduler, 100)
    plan = step(scheduler)
    assert grants(plan) == {stream.id: 1 for stream in streams} | {long.id: 13}
    assert plan.held_by == {Knob.BUDGET}


def test_a_chunk_caps_one_request_and_only_its_last_samples():
    scheduler = make_scheduler(budget=64, chunk=8)
    add(scheduler, 20, 1)
    chunks = [plan.chunks[0] for plan in drain(scheduler)]
    assert [(chunk.start, chunk.end, chunk.samples) for chunk in chunks] == [
        (0, 8, False),
        (8, 16, False),
        (16, 20, True),
    ]


def test_a_request_joins_the_step_after_another_leaves():
    scheduler = make_scheduler(seqs=2)
    short, long, late = add(scheduler, 3, 1), add(scheduler, 3), add(scheduler, 3)
    first = step(scheduler)
    assert (set(grants(first)), first.held_by) == ({short.id, long.id}, {Knob.SEQUENCES})
    assert grants(step(scheduler)) == {long.id: 1, late.id: 3}


def test_a_long_prompt_lets_a_short_one_past_and_wastes_no_budget():
    scheduler = make_scheduler(budget=64)
    long = add(scheduler, 1000)
    assert grants(step(scheduler)) == {long.id: 64}
    second, short = add(scheduler, 1000), add(scheduler, 10)
    assert grants(step(scheduler)) == {long.id: 38, second.id: 16, short.id: 10}


def test_without_chunking_a_prompt_runs_whole_or_waits():
    scheduler = make_scheduler(budget=64, chunk=8, max_model_len=64, chunked_prefill=False)
    first, second = add(scheduler, 40, 2), add(scheduler, 40, 2)
    assert [grants(step(scheduler)) for _ in range(2)] == [{first.id: 40}, {first.id: 1, second.id: 40}]
    with pytest.raises(SettingError, match="at least maxModelLen"):
        turn(scheduler, maxNumBatchedTokens=63, maxNumSeqs=1)


def test_the_newest_request_is_preempted_and_recomputed():
    scheduler = make_scheduler(blocks=6, prefix_caching=False)
    old, new = add(scheduler, 8, 12), add(scheduler, 8, 12)
    plans = drain(scheduler)
    assert (old.preemptions, new.preemptions, new.output_length) == (0, 1, 12)
    assert sum(plan.recomputed_tokens for plan in plans) == 12


@pytest.mark.parametrize(
    ("swap", "swapped"),
    [
        (SwapConfig(Preemption.SWAP, 8), True),
        (SwapConfig(Preemption.SWAP, 2), False),
        (SwapConfig(Preemption.AUTO, 8, block_cost_in_tokens=1), True),
        (SwapConfig(Preemption.AUTO, 8, block_cost_in_tokens=5), False),
    ],
)
def test_swap_is_used_when_it_fits_and_pays(swap, swapped):
    scheduler = make_scheduler(blocks=6, prefix_caching=False, swap=swap)
    add(scheduler, 8, 12), add(scheduler, 8, 12)
    plans = drain(scheduler)
    assert sum(plan.preempted_by_swap for plan in plans) == swapped
    assert any(plan.recomputed_tokens for plan in plans) != swapped


def test_no_evict_waits_instead_of_preempting():
    scheduler = make_scheduler(blocks=6, admission=Admission.NO_EVICT)
    add(scheduler, 8, 12), add(scheduler, 8, 12)
    plans = drain(scheduler)
    assert (len(plans), sum(plan.preemptions for plan in plans)) == (24, 0)


def test_a_request_that_can_never_fit_is_refused_with_the_limit():
    scheduler = make_scheduler(blocks=8, block_size=16)
    with pytest.raises(RequestError, match="holds at most 128 tokens"):
        add(scheduler, 200, 1)
    accepted = add(scheduler, 100, 20)
    turn(scheduler, gpuMemoryUtilization=0.5)
    with pytest.raises(RequestError, match="holds at most 64 tokens"):
        add(scheduler, 100, 20)
    drain(scheduler)
    assert accepted.output_length == 20


def test_lowering_every_knob_lets_running_requests_finish_undisturbed():
    scheduler = make_scheduler(blocks=100)
    running = [add(scheduler, 20, 20) for _ in range(6)]
    step(scheduler)
    turn(scheduler, maxNumSeqs=1, maxNumBatchedTokens=2, chunkSize=1, gpuMemoryUtilization=0.1)
    served = [request_id for _ in range(3) for request_id in grants(step(scheduler))]
    assert sorted(served) == [request.id for request in running]
    drain(scheduler)
    assert [(request.output_length, request.preemptions) for request in running] == [(20, 0)] * 6
    assert scheduler.kv.pool.resident == 10


def test_a_returning_conversation_reuses_its_prompt_and_answer():
    scheduler = make_scheduler()
    first = add(scheduler, range(10), 7)
    drain(scheduler)
    same, salted = add(scheduler, [*first.tokens, 1, 2]), add(scheduler, first.tokens, cache_salt="other")
    step(scheduler)
    assert (same.cached_tokens, salted.cached_tokens) == (16, 0)


def test_the_least_recently_used_prefix_is_evicted():
    scheduler = make_scheduler(blocks=5)

    def cached(token):
        request = add(scheduler, [token] * 9, 1)
        drain(scheduler)
        return request.cached_tokens

    assert [cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 0]


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_siblings_share_their_prompts_blocks(prefix_caching):
    scheduler = make_scheduler(chunk=16, prefix_caching=prefix_caching)
    leader, *siblings = (new_request(range(41), 5) for _ in range(4))
    scheduler.add(leader, siblings)
    tokens = sum(step(scheduler).tokens for _ in range(4))
    assert tokens == 41 + 4
    assert scheduler.kv.pool.used == 10 + 4
    stranger = add(scheduler, range(41))
    step(scheduler)
    assert stranger.cached_tokens == (40 if prefix_caching else 0)


def test_lower_priority_values_go_first():
    scheduler = make_scheduler(seqs=1)
    requests = [add(scheduler, 2, 1, priority=priority) for priority in (5, -1, 5, 0)]
    assert [plan.chunks[0].request_id for plan in drain(scheduler)] == [requests[i].id for i in (1, 3, 0, 2)]


def test_a_stream_of_urgent_requests_starves_nobody():
    scheduler = make_scheduler(seqs=1)
    patient = add(scheduler, 2, 1, priority=10**9)
    for _ in range(MAX_OVERTAKES + 1):
        assert patient.stage is Stage.WAITING
        add(scheduler, 2, 1)
        step(scheduler)
    assert patient.stage is Stage.FINISHED
