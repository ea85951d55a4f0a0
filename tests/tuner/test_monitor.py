import asyncio
from dataclasses import asdict
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import GatewayReport, OutcomeRecord
from setpoint_tuner.controller import SetKnobs
from setpoint_tuner.live.monitor import Monitor
from testkit.engines.gateways import fake_server, gateway_for
from testkit.engines.serving import Gate, serving
from testkit.processes import ADMIN_TOKEN, eventually


@pytest.fixture(scope="module")
def engine(tiny_model):
    with serving(tiny_model) as served:
        yield served


async def test_an_unstreamed_request_gets_its_first_token_and_gaps_from_the_engine(engine, tmp_path, session):
    async with gateway_for(tmp_path, [engine.url]) as gateway:
        monitor = Monitor(session)
        for count in (1, 2):
            await session.post(
                f"{gateway.url}/v1/completions", json={"prompt": "Hi", "max_tokens": 5, "ignore_eos": True}
            )
            seen = await monitor.observe({"one": engine.url}, [gateway.url], ADMIN_TOKEN)
            assert (len(seen.outcomes), len(seen.replicas[0].steps)) == (count, 5 * count)
    outcome = seen.outcomes[-1]
    assert outcome.arrival < outcome.first_token < outcome.end
    assert (outcome.ending, outcome.engine, len(outcome.gaps_ms)) == ("ok", engine.url, 4)


async def test_an_open_unstreamed_request_shows_whether_it_has_its_first_token(tiny_model, tmp_path, session):
    with serving(tiny_model, seqs=1) as held:
        gate = Gate(held.engine)
        gate.allow(2)
        async with gateway_for(tmp_path, [held.url]) as gateway:
            body = {"prompt": "Hi", "ignore_eos": True}
            requests = asyncio.gather(
                *(session.post(f"{gateway.url}/v1/completions", json=body) for _ in range(2))
            )
            await eventually(
                lambda: held.load()[1] == 1 and held.metric("vllm:generation_tokens_total"), "a token"
            )
            seen = await Monitor(session).observe({"one": held.url}, [gateway.url], ADMIN_TOKEN)
            gate.open()
            await requests
    assert sorted(outcome.first_token is None for outcome in seen.outcomes) == [False, True]


async def test_knobs_are_set_under_a_lease_and_a_refusal_is_reported(engine, session):
    monitor = Monitor(session)
    assert await monitor.set_knobs(SetKnobs(engine.url, Knobs(3), "trial-1"), ADMIN_TOKEN) is None
    (replica,) = (await monitor.observe({"one": engine.url}, [], ADMIN_TOKEN)).replicas
    assert (replica.knobs, replica.lease) == (Knobs(3), "trial-1")
    assert "capacity" in await monitor.set_knobs(SetKnobs(engine.url, Knobs(2000)), ADMIN_TOKEN)


async def not_found(_):
    return web.Response(status=404)


async def nonsense(_):
    return web.Response(
        text='{"instance": "x", "now": NaN, "cursor": 0, "ready_engines": 1, "ended": [], "open": []}'
    )


async def silence(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize("fault", [not_found, nonsense, silence])
async def test_a_process_that_cannot_be_read_is_missing_not_idle(engine, session, fault):
    async with fake_server(fault) as broken:
        seen = await Monitor(session).observe(
            {"good": engine.url, "bad": broken, "new": None}, [broken], ADMIN_TOKEN
        )
    assert ([replica.name for replica in seen.replicas], seen.members, seen.outcomes) == (
        ["good"],
        {"good", "bad", "new"},
        None,
    )


async def test_a_silent_process_is_waited_for_only_once_and_a_slow_one_comes_back(
    engine, session, monkeypatch
):
    monkeypatch.setattr("setpoint_tuner.live.reader._TIMEOUT", aiohttp.ClientTimeout(total=0.05))
    answers = asyncio.Event()

    async def relay(request):
        await answers.wait()
        async with session.get(engine.url + request.path_qs, headers=request.headers) as reply:
            return web.Response(body=await reply.read())

    async with fake_server(relay) as slow:
        monitor = Monitor(session)
        assert not (await monitor.observe({"one": slow}, [], ADMIN_TOKEN)).replicas
        monkeypatch.setattr("setpoint_tuner.live.reader._TIMEOUT", aiohttp.ClientTimeout())
        assert not (
            await monitor.observe({"one": slow}, [], ADMIN_TOKEN)
        ).replicas  # or it would never return
        answers.set()
        await asyncio.gather(*monitor._fetching)
        assert (await monitor.observe({"one": slow}, [], ADMIN_TOKEN)).replicas


async def outcomes_read(session, monkeypatch, reads):
    """One client's requests of a second each. A read is its delay, and how far our clock is ahead."""
    clock, pending = SimpleNamespace(now=0), list(enumerate(reads))
    monkeypatch.setattr("setpoint_tuner.live.reader.time", SimpleNamespace(time=lambda: clock.now))

    async def report(_):
        number, (delay, _) = pending.pop(0)
        clock.now += delay
        ended = OutcomeRecord(str(number), arrival=number, end=number + 1, ending="ok")
        return web.json_response(asdict(GatewayReport("x", number + 1, number + 1, 1, [ended], [])))

    async with fake_server(report) as gateway:
        monitor = Monitor(session)
        for number, (_, ahead) in enumerate(reads):
            clock.now = number + 1 + ahead
            seen = await monitor.observe({}, [gateway], ADMIN_TOKEN)
    return [(each.arrival, each.end) for each in seen.outcomes]


async def test_requests_that_follow_one_another_do_not_overlap_however_slowly_they_are_read(
    session, monkeypatch
):
    times = await outcomes_read(session, monkeypatch, [(0, 1000), (0.25, 1000), (0, 1000), (0.5, 1000)])
    assert times == [(1000, 1001), (1001, 1002), (1002, 1003), (1003, 1004)]


async def test_a_clock_that_is_set_forward_or_back_is_followed(session, monkeypatch):
    times = await outcomes_read(session, monkeypatch, [(0, 1000), (0, 2000), (0, 500)])
    assert times == [(1000, 1001), (2001, 2002), (502, 503)]
