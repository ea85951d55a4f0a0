"""Tenants through a real gateway, to a real engine."""

import asyncio
import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from setpoint_gateway.config import GatewayConfig, Targets, Waking, key_digest
from testkit.engines.gateways import ADMIN, gateway_for, key_of, tenant
from testkit.engines.serving import Gate, serving
from testkit.processes import eventually


def post(session, gateway, name, **body):
    body = {"prompt": "Hello", "ignore_eos": True, "max_tokens": 4} | body
    return session.post(f"{gateway.url}/v1/completions", json=body, headers=key_of(name))


async def status_of(*arguments, **body):
    async with post(*arguments, **body) as response:
        await response.read()
        return response.status


async def ended(gateway):
    await eventually(lambda: not gateway.outcomes.num_open, "requests to end")
    return gateway.outcomes.report().ended


async def metric(session, gateway, name, **labels):
    families = text_string_to_metric_families(
        await (await session.get(f"{gateway.url}/metrics", headers=ADMIN)).text()
    )
    samples = (sample for family in families for sample in family.samples)
    (value,) = (s.value for s in samples if s.name == f"setpoint_gateway_{name}" and s.labels == labels)
    return value


def reconfigure(gateway, **settings):
    gateway.config_path.write_text(GatewayConfig(**settings).model_dump_json())


async def until_status(status, *arguments):
    async with asyncio.timeout(60):
        while await status_of(*arguments) != status:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def test_adding_tenants_closes_both_doors_and_keys_rotate_live(tiny_model, tmp_path, session):
    with serving(tiny_model) as engine:
        async with gateway_for(tmp_path, [engine.url]) as gateway:
            assert [await status_of(session, door, None) for door in (gateway, engine)] == [200, 200]

            reconfigure(gateway, engines=[engine.url], tenants=[tenant("a"), tenant("b", key_digests=[])])
            await until_status(401, session, engine, "a")
            assert [await status_of(session, gateway, who) for who in ("a", "b", None)] == [200, 401, 401]
            assert (await session.get(f"{gateway.url}/v1/models")).status == 401
            assert (await session.get(f"{gateway.url}/v1/models", headers=key_of("a"))).status == 200
            assert engine.call("POST", "/tokenize", {"prompt": "x"}).status == 401
            assert engine.call("GET", "/ready").json == {"status": "ok"}

            reconfigure(
                gateway, engines=[engine.url], tenants=[tenant("a", key_digests=[key_digest("sk-new")])]
            )
            await until_status(401, session, gateway, "a")
            assert await status_of(session, gateway, "new") == 200


async def test_real_use_is_billed_and_no_key_or_prompt_is_kept(tiny_model, tmp_path, session, caplog):
    caplog.set_level(logging.DEBUG)
    with serving(tiny_model, api_key="the-engine's-own") as engine:
        async with gateway_for(tmp_path, [engine.url], tenants=[tenant("a"), tenant("b")]) as gateway:
            prompt = "private words " * 5
            usage = (await (await post(session, gateway, "a", prompt=prompt, n=2)).json())["usage"]
            stream = await (await post(session, gateway, "a", prompt=prompt, stream=True)).text()
            assert [line[:6] for line in stream.split("\n\n")] == ["data: "] * 5 + [""]
            assert await status_of(session, gateway, "a", prompt=prompt, n=0) == 400

            used = [
                (o.tenant, o.prompt_tokens, o.cached_tokens, o.output_tokens) for o in await ended(gateway)
            ]
            assert used == [("a", usage["prompt_tokens"], 0, 8), ("a", 71, 64, 4), ("a", None, None, None)]
            for name, kind, count in (("a", "prompt", 142), ("a", "output", 12), ("b", "output", 0)):
                assert await metric(session, gateway, "tenant_tokens_total", tenant=name, kind=kind) == count
            kept = caplog.text + await (await session.get(f"{gateway.url}/metrics", headers=ADMIN)).text()
            assert "sk-a" not in kept and "private" not in kept


@pytest.mark.parametrize("stream", [True, False])
async def test_an_abandoned_request_is_charged_for_what_was_done(tiny_model, tmp_path, session, stream):
    with serving(tiny_model, seqs=1) as engine:
        gate = Gate(engine.engine)
        gate.allow(7)
        async with gateway_for(tmp_path, [engine.url], tenants=[tenant("a")]) as gateway:
            requests = [
                asyncio.create_task(status_of(session, gateway, "a", max_tokens=3000, stream=stream))
                for _ in range(2)
            ]
            await eventually(lambda: engine.metric("vllm:generation_tokens_total") == 7, "seven tokens")
            await eventually(lambda: engine.load()[1] == 1, "the other to wait")
            for request in requests:
                request.cancel()
            await eventually(lambda: engine.engine.is_idle, "the hang-ups to be noticed")
            gate.open()  # the bill waits for the step that is under way, and includes it
            used = sorted((each.prompt_tokens, each.output_tokens) for each in await ended(gateway))
            assert used == [(0, 0), (6, 8)]
            assert await metric(session, gateway, "tenant_tokens_total", tenant="a", kind="output") == 8


async def test_if_the_engine_cannot_say_what_a_hang_up_used_its_last_report_counts(
    tiny_model, tmp_path, session, monkeypatch
):
    with serving(tiny_model) as engine:
        monkeypatch.setattr(engine.engine, "usage_of", lambda _: None)
        gate = Gate(engine.engine)
        gate.allow(7)
        async with gateway_for(tmp_path, [engine.url], tenants=[tenant("a")]) as gateway:
            request = asyncio.create_task(status_of(session, gateway, "a", max_tokens=3000))
            tickets = gateway.fleet.ready[0].tickets.values()
            await eventually(lambda: any(each.output_tokens == 7 for each in tickets), "a report of seven")
            request.cancel()
            await ended(gateway)
            assert await metric(session, gateway, "tenant_tokens_total", tenant="a", kind="output") == 7
            gate.open()


async def test_over_quota_is_a_429_with_openais_headers_until_the_quota_is_raised(
    tiny_model, tmp_path, session
):
    tenants = [tenant("a", tokens_per_minute=20, requests_per_minute=1000), tenant("b")]
    with serving(tiny_model) as engine:
        async with gateway_for(tmp_path, [engine.url], tenants=tenants) as gateway:
            # What it might have used doesn't count.
            stopped = await post(session, gateway, "a", max_tokens=3000, stop_token_ids=list(range(272)))
            assert int(stopped.headers["x-ratelimit-remaining-tokens"]) >= 13
            assert await status_of(session, gateway, "a", max_tokens=200) == 200

            refused = await post(session, gateway, "a")
            assert (refused.status, (await refused.json())["error"]["code"]) == (429, "rate_limit_exceeded")
            assert 400 < int(refused.headers["Retry-After"]) < 600
            limits = {
                name: value for name, value in refused.headers.items() if name.startswith("x-ratelimit")
            }
            assert len(limits) == 6 and limits["x-ratelimit-remaining-tokens"] == "0"
            assert [each.counted for each in await ended(gateway)] == [True, True, False]
            assert await status_of(session, gateway, "b") == 200

            reconfigure(gateway, engines=[engine.url], tenants=[tenant("a", tokens_per_minute=1000)])
            await until_status(200, session, gateway, "a")


@pytest.mark.parametrize("quota", [{"max_concurrent_requests": 2}, {"tokens_per_minute": 150}])
async def test_requests_sent_together_cannot_pass_a_quota(tiny_model, tmp_path, session, quota):
    with serving(tiny_model) as engine:
        gate = Gate(engine.engine)
        async with gateway_for(tmp_path, [engine.url], tenants=[tenant("a", **quota)]) as gateway:
            statuses = asyncio.gather(*(status_of(session, gateway, "a", max_tokens=120) for _ in range(6)))
            await eventually(lambda: len(gateway.outcomes.report().ended) == 4, "four refusals")
            gate.open()
            assert sorted(await statuses) == [200] * 2 + [429] * 4


async def test_tenants_share_no_prefix_whatever_they_send(tiny_model, tmp_path, session):
    async def cached(name, **body):
        answer = await session.post(
            f"{gateway.url}/v1/completions",
            json={"prompt": "x" * 40} | body,
            headers=key_of(name) | {"X-Setpoint-Tenant": "a"},
        )
        return (await answer.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(tiny_model) as engine:
        async with gateway_for(tmp_path, [engine.url], tenants=[tenant("a"), tenant("b")]) as gateway:
            assert [await cached("a"), await cached("a")] == [0, 32]
            assert [await cached("b", cache_salt=salt) for salt in ("", "a", "a\n")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("holder", "settings"),
    [
        ("batch", {"seqs": 2}),
        ("standard", {"seqs": 2}),
        ("batch", {"max_blocks": 26, "prefix_caching": False}),
    ],
)
async def test_whoever_fills_the_engine_makes_way_and_then_finishes(
    tiny_model, tmp_path, session, holder, settings
):
    tenants = [tenant("bulk", priority_class=holder), tenant("chat")]
    with serving(tiny_model, **settings) as engine:
        gate = Gate(engine.engine)
        async with gateway_for(tmp_path, [engine.url], tenants=tenants) as gateway:
            long = {"prompt": "x" * 192, "max_tokens": 15, "priority": -100}
            bulk = asyncio.gather(*(status_of(session, gateway, "bulk", **long) for _ in range(2)))
            await eventually(lambda: sum(engine.load()[:2]) == 2, "both to arrive")
            gate.allow(2)
            await eventually(lambda: engine.load()[0] == 2, "both to run")
            chat = asyncio.create_task(status_of(session, gateway, "chat", max_tokens=2))
            await eventually(lambda: sum(engine.load()[:2]) == 3, "the third to arrive")
            gate.allow(7)
            assert await asyncio.wait_for(chat, 30) == 200 and not bulk.done()
            gate.open()
            assert await bulk == [200, 200]
            assert [each.counted for each in await ended(gateway)] == [True, *[holder != "batch"] * 2]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_wait_past_the_slo_is_shed_from_the_engine_too_and_costs_nothing(
    tiny_model, tmp_path, session, stream
):
    with serving(tiny_model, seqs=1) as engine:
        gate = Gate(engine.engine)
        async with gateway_for(tmp_path, [engine.url], targets=Targets(latency=0.2)) as gateway:
            running = asyncio.create_task(status_of(session, gateway, None, stream=stream))
            await eventually(lambda: engine.load()[0] == 1, "one to run")
            late = await asyncio.gather(*(post(session, gateway, None, stream=stream) for _ in range(3)))
            assert [(each.status, "Retry-After" in each.headers) for each in late] == [(503, True)] * 3
            gate.open()
            assert await running == 200
            assert [each.ending for each in await ended(gateway)] == ["shed"] * 3 + ["ok"]
            assert await metric(session, gateway, "tenant_tokens_total", tenant="", kind="prompt") == 6


async def test_a_503_for_one_request_leaves_the_engine_to_others_unless_it_drains(
    tiny_model, tmp_path, session, monkeypatch
):
    with serving(tiny_model, seqs=4, max_waiting=1) as engine:
        gate = Gate(engine.engine)
        async with gateway_for(tmp_path, [engine.url], tenants=[tenant("a")]) as gateway:
            running = asyncio.create_task(status_of(session, gateway, "a"))
            await eventually(lambda: engine.load()[0] == 1, "one to run")
            stopped = asyncio.Event()

            async def probe_no_more(_):
                stopped.set()
                await asyncio.Event().wait()

            monkeypatch.setattr(gateway.fleet, "_pause", probe_no_more)
            await stopped.wait()
            assert await status_of(session, gateway, "a", n=5) == 503 and gateway.fleet.ready
            engine.engine.draining = True
            assert await status_of(session, gateway, "a") == 503 and not gateway.fleet.ready
            gate.open()
            assert await running == 200


async def test_two_gateways_leave_room_for_each_others_requests(tiny_model, tmp_path_factory, session):
    with serving(tiny_model, seqs=2) as engine:
        gate = Gate(engine.engine)
        async with (
            gateway_for(tmp_path_factory.mktemp("one"), [engine.url]) as one,
            gateway_for(tmp_path_factory.mktemp("other"), [engine.url]) as other,
        ):
            first = asyncio.gather(*(status_of(session, one, None) for _ in range(3)))
            await eventually(lambda: other.fleet.occupancy == 1.5, "the other gateway to hear")
            second = asyncio.create_task(status_of(session, other, None))
            await eventually(lambda: other.dispatcher.queue.length == 1, "its request to wait")
            gate.open()
            assert [*await first, await second] == [200] * 4


async def test_with_no_engine_a_request_is_held_until_one_wakes(tiny_model, tmp_path, session):
    settings = {"waking": Waking(hold_seconds=600, model="tiny"), "targets": Targets(latency=0.01)}
    async with gateway_for(tmp_path, [], **settings) as gateway:
        assert (await session.get(f"{gateway.url}/ready")).status == 200
        assert (
            json.loads(await (await session.get(f"{gateway.url}/v1/models")).text())["data"][0]["id"]
            == "tiny"
        )
        held = asyncio.gather(*(status_of(session, gateway, None) for _ in range(4)))
        await eventually(lambda: gateway.dispatcher.queue.length == 4, "the requests to be held")
        with serving(tiny_model, seqs=1) as engine:
            reconfigure(gateway, engines=[engine.url], **settings)
            assert await held == [200] * 4

        reconfigure(gateway, waking=Waking(hold_seconds=0.1, model="tiny"))
        refused = await post(session, gateway, None)
        assert (await refused.json())["error"]["message"] == "no engine became ready within 0.1 s"


@pytest.mark.parametrize(
    "rest",
    [
        b"Authorization: Bearer sk-a\x00\r\n\r\n",
        b"Authorization: Bearer sk-a\r\nTransfer-Encoding: chunked\r\n\r\nprivate\r\n",
        b"Authorization: Bearer sk-a\r\nContent-Encoding: gzip\r\nContent-Length: 7\r\n\r\nprivate",
    ],
    ids=["header", "chunk", "encoding"],
)
async def test_a_malformed_request_is_a_400_and_is_not_quoted_in_the_log(tmp_path, caplog, rest):
    async with gateway_for(tmp_path, [], tenants=[tenant("a")]) as gateway:
        reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: gateway\r\n" + rest)
        assert b" 400 " in await reader.readline()
        writer.close()
    assert "sk-a" not in caplog.text and "private" not in caplog.text
