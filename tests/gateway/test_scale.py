"""What keeps a gateway quick under a crowd: the shortcut, the bound on bodies, and short scrapes."""

import asyncio
import io
import json
from itertools import pairwise
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from setpoint_gateway.config import PoolConfig, Waking
from setpoint_gateway.outcomes import new_outcome
from setpoint_gateway.relay import bodies
from setpoint_gateway.relay.events import EventReader
from setpoint_gateway.relay.shortcut import Shortcut
from setpoint_gateway.telemetry import metrics
from testkit.engines.gateways import ADMIN, fake_server, gateway_for, key_of, tenant
from testkit.engines.mock import MockEngine, mock_engine
from testkit.processes import eventually

CHAT = "/v1/chat/completions"


def framed(text, finish=None, **more):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    event = b"data: %b\n\n" % json.dumps({"id": "a", "choices": [choice]} | more).encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def what_passes(*reads, unsent=0):
    """Gives what went straight to the client, what was left to aiohttp, and the tokens counted."""
    passed, left, reader = [], [], EventReader(sends_usage=False, hides_usage=False)
    usual = SimpleNamespace(data_received=left.append)
    engine = SimpleNamespace(
        get_protocol=lambda: usual, set_protocol=lambda each: setattr(engine, "now", each)
    )
    client = SimpleNamespace(
        write=passed.append, get_write_buffer_size=lambda: unsent, is_closing=lambda: False
    )
    with Shortcut(engine, client, reader, new_outcome()):
        for each in reads:
            engine.now.data_received(each)
    assert engine.now is usual
    return passed, left, reader.tokens


def test_only_whole_plain_tokens_take_the_shortcut_and_only_to_a_client_that_keeps_up():
    plain = [framed("one"), framed("two"), framed("sixteen letters.") + framed("a")]
    assert what_passes(*plain) == (plain, [], 7)
    assert what_passes(*plain, unsent=1) == ([], plain, 0)
    done, usage = b"e\r\ndata: [DONE]\n\n\r\n", framed("a", usage={"prompt_tokens": 1})
    for other in (
        framed("a", "stop"),
        usage,
        framed("a", error={"code": 1}),
        done,
        b"0\r\n\r\n",
        plain[0][:-3],
    ):
        assert what_passes(plain[0], other, plain[1]) == (plain[:1], [other, plain[1]], 1)


@given(
    st.lists(st.text(min_size=1, max_size=6), min_size=1, max_size=8),
    st.sets(st.integers(1, 900), max_size=4),
)
def test_however_reads_fall_no_byte_is_lost_or_reordered_and_the_ending_is_read_in_full(texts, cuts):
    chunks = [*map(framed, texts), framed("x", "stop")]
    whole = b"".join(chunks)
    ends = sorted(
        {sum(map(len, chunks[:count])) for count in range(len(chunks) + 1)} | {e % len(whole) for e in cuts}
    )
    passed, left, _ = what_passes(*(whole[start:end] for start, end in pairwise(ends)))
    assert b"".join(passed + left) == whole and b"".join(left).endswith(chunks[-1])


@pytest.mark.parametrize("version", [aiohttp.HttpVersion11, aiohttp.HttpVersion10])
async def test_streams_arrive_whole_on_connections_that_are_used_again(tmp_path, version):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "stream": True}
    async with mock_engine(0.002) as url, gateway_for(tmp_path, [url]) as gateway:
        async with aiohttp.ClientSession() as client:
            direct = await (await client.post(url + CHAT, json=body)).read()
        async with aiohttp.ClientSession(version=version) as client:
            for _ in range(3):
                assert await (await client.post(gateway.url + CHAT, json=body)).read() == direct
        ended = gateway.outcomes.report().ended
        assert [each.output_tokens for each in ended] == [30] * 3


async def test_a_tenants_large_bodies_wait_their_turn_and_another_tenants_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(bodies, "FOR_A_TENANT_BYTES", 500_000)
    body, arrived = json.dumps({"prompt": "x" * 200_000}).encode(), []

    async def handle(request):
        arrived.append(len(await request.read()))
        return web.json_response({})

    async def stalled():
        yield body[:100_000]
        await goes_on.wait()
        yield body[100_000:]

    def post(name, data):
        headers = key_of(name) | {"Content-Length": str(len(body))}
        return asyncio.ensure_future(client.post(f"{gateway.url}/v1/completions", data=data, headers=headers))

    goes_on, tenants = asyncio.Event(), [tenant("a"), tenant("b")]
    async with (
        fake_server(handle) as url,
        gateway_for(tmp_path, [url], tenants=tenants) as gateway,
        aiohttp.ClientSession() as client,
    ):
        held = [post("a", stalled()) for _ in range(2)]
        await eventually(lambda: gateway._bodies._in_all._used == 2 * len(body), "both to hold their room")
        third = post("a", io.BytesIO(body))
        await eventually(lambda: gateway.num_open == 3, "the third")
        assert (await post("b", io.BytesIO(body))).status == 200 and not third.done()
        goes_on.set()
        assert [each.status for each in await asyncio.gather(*held, third)] == [200] * 3
        assert arrived == [len(body)] * 4
        assert gateway._bodies._in_all._used == gateway._bodies._for_retries._used == 0


async def test_bodies_of_unknown_length_take_room_as_they_grow_and_never_wait_on_each_other(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(bodies, "FOR_A_TENANT_BYTES", 500_000)

    async def handle(request):
        return web.json_response({"size": len(await request.read())})

    async def chunks():
        for _ in range(9):
            yield b" " * 100_000
            await asyncio.sleep(0.01)

    async with (
        fake_server(handle) as url,
        gateway_for(tmp_path, [url], tenants=[tenant("a")]) as gateway,
        aiohttp.ClientSession(headers=key_of("a")) as client,
    ):
        replies = await asyncio.gather(*(client.post(gateway.url + CHAT, data=chunks()) for _ in range(4)))
        assert [await each.json() for each in replies] == [{"size": 900_000}] * 4
        assert gateway._bodies._in_all._used == gateway._bodies._overdraft._used == 0


async def test_a_hang_up_while_a_dropped_request_waits_for_an_engine_to_wake_ends_only_that_request(tmp_path):
    async def drop(request):
        dropped.set()
        request.transport.abort()
        return web.Response()

    async def ready(_):
        return web.Response(status=503) if dropped.is_set() else await MockEngine(0, 8).ready(_)

    dropped, waking = asyncio.Event(), Waking(hold_seconds=60, model="m")
    async with (
        fake_server(drop, ready=ready) as url,
        gateway_for(tmp_path, [url], waking=waking) as gateway,
        aiohttp.ClientSession() as client,
    ):
        request = asyncio.ensure_future(client.post(gateway.url + CHAT, json={"prompt": "Hi"}))
        await eventually(lambda: dropped.is_set() and gateway.dispatcher.queue.length, "it to be held")
        request.cancel()
        await eventually(lambda: not gateway.num_open, "it to end")
        assert (await client.get(f"{gateway.url}/health")).status == 200


@pytest.mark.parametrize(("room", "status"), [(1 << 20, 200), (0, 500)])
async def test_a_large_body_is_retried_only_if_there_was_room_to_keep_it(tmp_path, monkeypatch, room, status):
    monkeypatch.setattr(bodies, "FOR_RETRIES_BYTES", room)
    sizes = []

    async def fail_once(request):
        sizes.append(len(await request.read()))
        return web.json_response({}, status=200 if sizes[1:] else 500)

    async with fake_server(fail_once) as first, fake_server(fail_once) as second:
        async with gateway_for(tmp_path, [first, second]) as gateway, aiohttp.ClientSession() as client:
            gateway._bodies._for_retries.try_take(1)  # with none taken, any size would fit
            reply = await client.post(f"{gateway.url}/v1/completions", json={"prompt": "x" * 200_000})
    assert reply.status == status and len(set(sizes)) == 1


async def test_past_the_limit_on_pairs_a_tenants_tokens_still_add_up(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_PAIRS", 2)
    monkeypatch.setattr(metrics, "_SAMPLES_AT_ONCE", 3)
    async with mock_engine() as url, aiohttp.ClientSession() as client:
        pools = [PoolConfig(name=name, model=name, engines=[url]) for name in "wxyz"]
        async with gateway_for(tmp_path, [], ready=4, pools=pools, tenants=[tenant("a")]) as gateway:
            for name in "wxyz":
                body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
                await (await client.post(gateway.url + CHAT, json=body, headers=key_of("a"))).read()
            text = await (await client.get(f"{gateway.url}/metrics", headers=ADMIN)).text()
    (family,) = (
        e for e in text_string_to_metric_families(text) if e.name == "setpoint_gateway_tenant_tokens"
    )
    output = {
        each.labels.get("pool"): each.value for each in family.samples if each.labels["kind"] == "output"
    }
    assert output == {"w": 5, "x": 5, None: 10}
