"""The queue's decisions, on a clock that the test moves and an engine that only reports."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from setpoint_gateway.config import GatewayConfig, Targets
from setpoint_gateway.demand import Demand
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.outcomes import new_outcome
from setpoint_gateway.queueing import dispatcher as dispatcher_module
from setpoint_gateway.queueing import shedding
from setpoint_gateway.queueing.dispatcher import Dispatcher
from setpoint_gateway.tenancy.tenants import Tenant
from setpoint_gateway.ticket import Ticket
from testkit.engines.gateways import backend_with, tenant


class Rig:
    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(dispatcher_module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(dispatcher_module, "_SWEEP_SECONDS", 0)
        self.engine = backend_with(max_num_seqs=2)
        self.fleet = SimpleNamespace(ready=[self.engine], canaries=[], is_urgent=asyncio.Event())
        self.dispatcher = Dispatcher(self.fleet)
        self.refusals = {}
        self.tasks = []

    def set_slo(self, **targets):
        self.dispatcher.shedder.configure(GatewayConfig(targets=Targets(**targets)))

    async def send(self, who, count=1, tokens=100):
        async def place(ticket):
            try:
                await self.dispatcher.place(ticket)
            except RefusalError as refusal:
                self.refusals[ticket] = refusal

        tickets = [Ticket(replace(new_outcome(), arrival=self.now), who) for _ in range(count)]
        for ticket in tickets:
            ticket.charge(ticket.expect(Demand(prompt_tokens=tokens - 1, max_tokens=1), tokens))
            self.tasks.append(asyncio.create_task(place(ticket)))
        await self.wait(0)
        return tickets

    async def wait(self, seconds):
        self.now += seconds
        for _ in range(4):
            await asyncio.sleep(0)

    def finish_oldest(self):
        ticket = next(iter(self.engine.tickets.values()))
        self.dispatcher.observe_answer(ticket, self.now)
        self.dispatcher.release(ticket)
        return ticket


@pytest.fixture
async def rig(monkeypatch):
    rig = Rig(monkeypatch)
    yield rig
    for task in rig.tasks:
        task.cancel()


def someone(name, **fields):
    who = Tenant(name)
    who.configure(tenant(name, **fields), 1, now=0)
    return who


async def test_tenants_with_work_waiting_get_tokens_by_weight_whatever_their_lengths(rig):
    for name, weight, tokens in (("a", 1, 20), ("b", 2, 300), ("c", 4, 100)):
        await rig.send(someone(name, weight=weight), 500, tokens)
    served = Counter()
    for _ in range(600):
        ticket = rig.finish_oldest()
        served[ticket.tenant.name] += ticket.charged / ticket.tenant.weight
    assert len(served) == 3 and max(served.values()) < 1.1 * min(served.values())


async def test_a_guess_is_corrected_by_real_use(rig):
    await rig.send(someone("understated"), 300)
    await rig.send(someone("exact"), 300)
    turns = Counter()
    for _ in range(200):
        ticket = rig.finish_oldest()
        ticket.charge(300 if ticket.tenant.name == "understated" else 100)
        turns[ticket.tenant.name] += 1
    assert turns["exact"] == pytest.approx(150, abs=5)


async def test_idling_earns_no_credit(rig):
    await rig.send(someone("early"), 200)
    for _ in range(100):
        rig.finish_oldest()
    await rig.send(someone("late"), 100)
    assert Counter(rig.finish_oldest().tenant.name for _ in range(60))["late"] == pytest.approx(30, abs=3)


async def test_the_refund_for_an_oversized_prompt_starves_no_one(rig):
    early = someone("early")
    (oversized,) = await rig.send(early, tokens=1_000_000)
    await rig.send(early, 300, tokens=1000)
    assert rig.finish_oldest() is oversized
    oversized.charge(0)
    await rig.send(someone("late"), 100, tokens=1000)
    assert Counter(rig.finish_oldest().tenant.name for _ in range(100))["late"] > 40


async def test_the_engine_is_fed_past_whatever_the_knobs_are_now(rig):
    await rig.send(Tenant(""), 100, tokens=2)
    assert len(rig.engine.tickets) == 3
    rig.engine.hear(backend_with(max_num_seqs=64).load, (), rig.now)
    rig.fleet.on_news(rig.engine)
    assert len(rig.engine.tickets) == 72


async def test_a_flood_is_shed_and_left_out_of_the_verdict_while_a_modest_tenant_passes(rig):
    rig.set_slo(time_to_first_token=1)
    flood = await rig.send(someone("flood"), 20)
    (modest,) = await rig.send(someone("modest"))
    assert modest.tried and modest.priority < flood[2].priority
    await rig.wait(0.9)
    assert not rig.refusals
    await rig.wait(0.2)
    assert list(rig.refusals) == flood[3:]
    assert not any(each.outcome.counted for each in rig.refusals)
    response = rig.refusals[flood[3]].response()
    assert (response.status, response.headers["Retry-After"]) == (503, "1")


async def test_when_there_is_no_one_to_protect_a_shed_counts(rig):
    rig.set_slo(latency=1)
    await rig.send(someone("alone"), 5)
    await rig.wait(2)
    assert [each.outcome.counted for each in rig.refusals] == [True, True]


async def test_under_lasting_overload_requests_are_shed_as_they_arrive_whatever_their_length(rig):
    rig.set_slo(latency=2)
    who, waits, served = Tenant(""), [], Counter()
    for tick in range(300):
        for tokens in (10, 1000, 10) if tick % 2 else (1000, 10, 1000):
            (ticket,) = await rig.send(who, tokens=tokens)
            served[tokens] += tick > 100 and ticket not in rig.refusals
        await rig.wait(0.1)
        ticket = rig.finish_oldest()
        waits.append(rig.now - ticket.outcome.arrival)
    assert max(waits[100:]) < 1.5
    assert served.total() == pytest.approx(200, abs=10) and min(served.values()) > 70


async def test_batch_work_waits_past_the_slo_but_is_the_first_to_go(rig):
    rig.set_slo(latency=1)
    batch = await rig.send(someone("bulk", priority_class="batch"), 6)
    await rig.wait(60)
    assert not rig.refusals
    chat = await rig.send(someone("chat"), 4)
    assert [bool(each.tried) for each in chat] == [True, True, True, False]
    await rig.wait(2)
    assert list(rig.refusals) == [*batch[3:], chat[3]]


async def test_with_places_free_an_slo_that_is_out_of_reach_sheds_nothing(rig):
    rig.set_slo(time_to_first_token=0.001)
    rig.engine.hear(backend_with(max_num_seqs=64).load, (), rig.now)
    await rig.send(Tenant(""), 8, tokens=4000)
    assert rig.dispatcher.queue.length == 6
    for _ in range(8):
        await rig.wait(5)
        rig.finish_oldest()
    assert not rig.refusals


async def test_one_burst_that_fits_the_batch_is_served_but_a_stream_of_prompts_is_not(rig):
    rig.set_slo(time_to_first_token=1)
    rig.engine.hear(backend_with(max_num_seqs=64).load, (), rig.now)
    who = Tenant("")
    await rig.send(who, 9, tokens=4000)
    rig.finish_oldest()
    await rig.wait(5)
    assert not rig.refusals
    await rig.send(who, tokens=4000)
    assert len(rig.refusals) == 6


@pytest.mark.parametrize("limit", [{"MOST_WAITING": 10}, {"MOST_WAITING_BYTES": 1000}])
async def test_a_full_queue_drops_from_whoever_filled_it(rig, monkeypatch, limit):
    monkeypatch.setattr(shedding, *limit.popitem())
    await rig.send(someone("flood"), 13)
    await rig.send(someone("modest"), 5)
    assert rig.dispatcher.queue.length == 10
    assert {each.tenant.name for each in rig.refusals} == {"flood"}


async def test_a_full_canary_makes_up_for_a_burst_and_only_what_it_never_could_counts_against_it(rig):
    canary, anyone = backend_with(max_num_seqs=1), Tenant("")
    canary.is_canary, rig.fleet.canaries, rig.fleet.canary_percent = True, [canary], 10

    async def send(*, is_for_canary):
        ticket = Ticket(replace(new_outcome(), arrival=rig.now), anyone, is_for_canary=is_for_canary)
        await rig.dispatcher.place(ticket)
        if ticket in rig.engine.tickets.values():
            rig.dispatcher.release(ticket)
        return ticket

    burst = [await send(is_for_canary=True) for _ in range(30)]
    taken = list(canary.tickets.values())
    assert sum(each.outcome.diverted for each in burst) == 30 - len(taken) - 16
    for ticket in taken:
        rig.dispatcher.release(ticket)
    made_up = 0
    for _ in range(30):
        ticket = await send(is_for_canary=False)
        if ticket in canary.tickets.values():
            made_up += 1
            rig.dispatcher.release(ticket)
    assert made_up == 16
