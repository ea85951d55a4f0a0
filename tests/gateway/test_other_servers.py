"""In front of a server that speaks only OpenAI's API, Responses or Messages."""

import asyncio
import json
import random

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from setpoint_gateway.demand import read_demand
from setpoint_gateway.engines.window import Window
from setpoint_gateway.relay.events import EventReader
from setpoint_gateway.relay.usage import UsageScanner
from testkit.engines.gateways import backend_with, fake_server, gateway_for, key_of, tenant
from testkit.processes import eventually

USAGE = {"prompt_tokens": 5, "completion_tokens": 7}


def events(*items):
    named = (
        f"event: {each['type']}\n" if isinstance(each, dict) and "type" in each else "" for each in items
    )
    data = (each if isinstance(each, str) else json.dumps(each) for each in items)
    return "".join(f"{name}data: {text}\n\n" for name, text in zip(named, data, strict=True)).encode()


ROLE, FOUR = (
    {"choices": [{"delta": {"role": "assistant"}}]},
    {"choices": [{"delta": {"content": "one two and four"}}]},
)
FINISH = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": USAGE}
CREATED, DELTA = (
    {"type": "response.created", "response": {}},
    {"type": "response.output_text.delta", "delta": "x"},
)
START = {"type": "message_start", "message": {"usage": {"input_tokens": 2, "cache_read_input_tokens": 3}}}
BLOCK = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "x"}}
STREAMS = {
    "chat": ("/v1/chat/completions", events(ROLE, FOUR, FINISH, "[DONE]")),
    "no-done": ("/v1/chat/completions", events(FOUR, FINISH)),
    "responses": (
        "/v1/responses",
        events(
            CREATED,
            DELTA,
            {"type": "response.completed", "response": {"usage": {"input_tokens": 5, "output_tokens": 7}}},
        ),
    ),
    "messages": (
        "/v1/messages",
        events(
            START, BLOCK, {"type": "message_delta", "usage": {"output_tokens": 7}}, {"type": "message_stop"}
        ),
    ),
}


def answering(body, kind="text/event-stream"):
    async def handle(_):
        return web.Response(body=body, content_type=kind)

    return handle


async def settled(gateway):
    await eventually(lambda: not gateway.outcomes.num_open, "requests to end")
    return [(each.ending, each.prompt_tokens, each.output_tokens) for each in gateway.outcomes.report().ended]


@pytest.mark.parametrize(("path", "stream"), STREAMS.values(), ids=STREAMS)
async def test_each_kind_of_stream_passes_whole_and_is_billed_by_its_usage(tmp_path, session, path, stream):
    async with (
        fake_server(answering(stream)) as url,
        gateway_for(tmp_path, [url], tenants=[tenant("a")]) as gateway,
    ):
        reply = await session.post(gateway.url + path, json={}, headers={"X-Api-Key": "sk-a"})
        assert await reply.read() == stream
        assert await settled(gateway) == [("ok", 5, 7)]


@given(st.sampled_from([stream for _, stream in STREAMS.values()]), st.integers(1, 40), st.booleans())
def test_a_stream_reads_the_same_however_it_is_split_and_its_lines_end(stream, size, is_crlf):
    reader, sent = (
        EventReader(sends_usage=False, hides_usage=False),
        stream.replace(b"\n", b"\r\n") if is_crlf else stream,
    )
    passed = b"".join(reader.take(sent[start : start + size]) for start in range(0, len(sent), size))
    assert (passed + reader.take_rest(), reader.ending, reader.usage[::2]) == (stream, "ok", (5, 7))


def test_only_output_counts_as_tokens_and_an_event_may_hold_several():
    reader = EventReader(sends_usage=False, hides_usage=False)
    reader.take(b": ping\n\n" + events(ROLE, CREATED, START))
    assert reader.tokens == 0
    reader.take(events(FOUR))
    assert reader.tokens == 4


@pytest.mark.parametrize(
    ("stream", "ending"),
    [
        (events(FOUR, {"error": {"type": "InternalServerError", "code": 500}}, "[DONE]"), "failed"),
        (events(FOUR, {"error": {"type": "BadRequestError", "code": 400}}, "[DONE]"), "rejected"),
        (events(CREATED, DELTA, {"type": "response.failed", "response": {}}), "failed"),
        (events(START, BLOCK, {"type": "error", "error": {"type": "internal_error"}}), "failed"),
        (events(START, BLOCK), "failed"),
    ],
    ids=range(5),
)
async def test_a_stream_that_fails_is_not_taken_for_whole(tmp_path, session, stream, ending):
    async with fake_server(answering(stream)) as url, gateway_for(tmp_path, [url]) as gateway:
        last = (await (await session.post(f"{gateway.url}/v1/messages", json={})).text()).split("\n\n")[-2]
        assert ("error" in last or "failed" in last) and last.startswith("event:") == stream.startswith(
            b"event:"
        )
        assert [each[0] for each in await settled(gateway)] == [ending]


@pytest.mark.parametrize(("asks", "refuses"), [(False, False), (True, False), (False, True)])
async def test_usage_is_asked_for_and_shown_only_to_a_client_that_asked(tmp_path, session, asks, refuses):
    async def handle(request):
        wanted = (await request.json()).get("stream_options", {}).get("include_usage")
        if wanted and refuses:
            return web.Response(status=400)
        return await answering(events(FOUR, *[{"choices": [], "usage": USAGE}] * bool(wanted), "[DONE]"))(
            None
        )

    body = {"prompt": [1], "stream": True} | ({"stream_options": {"include_usage": True}} if asks else {})
    async with fake_server(handle) as url, gateway_for(tmp_path, [url]) as gateway:
        text = await (await session.post(f"{gateway.url}/v1/completions", json=body)).text()
        assert ("usage" in text, text.endswith("[DONE]\n\n")) == (asks, True)
        assert await settled(gateway) == [("ok", None, None) if refuses else ("ok", 5, 7)]


@pytest.mark.parametrize(
    ("path", "answer", "used"),
    [
        ("/v1/chat/completions", {"usage": USAGE}, (5, 7)),
        ("/v1/responses", {"usage": USAGE, "metadata": {"usage": {"prompt_tokens": 1}}}, (5, 7)),
        ("/v1/embeddings", {"data": [0.5] * 100_000, "usage": {"prompt_tokens": 9}}, (9, 0)),
        ("/v1/rerank", {"usage": {"total_tokens": 9}, "results": ['"usage": {"total_tokens": 99}']}, (9, 0)),
    ],
    ids=["chat", "echoed", "long", "quoted"],
)
async def test_a_whole_answer_is_billed_by_its_usage(tmp_path, session, path, answer, used):
    handle = answering(json.dumps(answer).encode(), "application/json")
    async with fake_server(handle) as url, gateway_for(tmp_path, [url]) as gateway:
        for _ in range(3):
            assert await (await session.post(gateway.url + path, json={})).json() == answer
        assert await settled(gateway) == [("ok", *used)] * 3


@given(st.integers(1, 80))
def test_usage_is_found_across_parts(size):
    scanner, body = UsageScanner(), json.dumps({"text": "é" * 50, "usage": USAGE}).encode()
    for start in range(0, len(body), size):
        scanner.scan(body[start : start + size])
    assert scanner.usage == (5, 0, 7)


async def test_an_image_and_tools_pass_unchanged_and_the_image_is_not_taken_for_text(tmp_path, session):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (8 << 20)}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
    ]
    body, seen = json.dumps({"messages": messages, "tools": [{"type": "function"}]}).encode(), []

    async def handle(request):
        seen.append(await request.content.read())
        return web.json_response({"usage": USAGE})

    async with fake_server(handle) as url, gateway_for(tmp_path, [url]) as gateway:
        assert (await session.post(f"{gateway.url}/v1/chat/completions", data=body)).status == 200
    assert seen == [body] and 0 < read_demand(body, "").prompt_tokens < 20


@pytest.mark.parametrize("path", ["/health", "/v1/models"])
async def test_a_server_with_no_ready_route_is_routed_to(tmp_path, session, path):
    async def handle(request):
        return web.Response(status=200 if request.path in (path, "/v1/completions") else 404)

    async with fake_server(handle, ready=handle) as url, gateway_for(tmp_path, [url]) as gateway:
        assert (await session.post(f"{gateway.url}/v1/completions", json={})).status == 200


async def test_a_flood_waits_in_the_gateway_where_another_tenant_can_pass_it(tmp_path, session):
    go, order = asyncio.Event(), []

    async def handle(request):
        order.append((await request.json())["user"])
        await go.wait()
        return web.json_response({"usage": USAGE})

    def send(name):
        return session.post(f"{gateway.url}/v1/completions", json={"user": name}, headers=key_of(name))

    async with (
        fake_server(handle) as url,
        gateway_for(tmp_path, [url], tenants=[tenant("a"), tenant("b")]) as gateway,
    ):
        flood = asyncio.gather(*(send("a") for _ in range(60)))
        await eventually(lambda: gateway.outcomes.num_open == 60, "the flood")
        other = asyncio.ensure_future(send("b"))
        await eventually(lambda: "b" in order, "the other tenant's request")
        go.set()
        assert {each.status for each in [await other, *await flood]} == {200}
    assert order.index("b") < 12


@pytest.mark.parametrize("slots", [4, 40, 300])
def test_the_window_finds_a_size_that_fills_the_server_without_a_long_queue(slots):
    window, sizes, rng = Window(), [], random.Random(0)
    for _ in range(3000):
        window.observe(
            max(1, window.size / slots) * rng.lognormvariate(0, 0.2), 0, 1, unanswered=int(window.size)
        )
        sizes.append(window.size)
    assert slots <= min(sizes[-500:]) <= max(sizes[-500:]) <= 4 * slots


async def test_a_hang_up_counts_against_its_tenant_until_the_engine_has_stopped(tmp_path, session):
    stopped, arrived = asyncio.Event(), asyncio.Event()

    async def handle(request):
        arrived.set()
        await stopped.wait()
        return web.json_response({"prompt_tokens": 3, "cached_tokens": 0, "output_tokens": 1})

    async def ready(_):
        return web.json_response(vars(backend_with().load))

    def send():
        return session.post(f"{gateway.url}/v1/completions", json={}, headers=key_of("a"))

    tenants = [tenant("a", max_concurrent_requests=1)]
    async with (
        fake_server(handle, ready=ready) as url,
        gateway_for(tmp_path, [url], tenants=tenants) as gateway,
    ):
        first = asyncio.ensure_future(send())
        await arrived.wait()
        arrived.clear()
        first.cancel()
        await arrived.wait()  # the gateway asks for its usage
        assert (await send()).status == 429
        stopped.set()
        assert ("abandoned", 3, 1) in await settled(gateway)
        assert (await send()).status == 200


async def test_a_draining_gateway_closes_each_connection_after_its_answer(tmp_path, session):
    async with (
        fake_server(answering(b"{}", "application/json")) as url,
        gateway_for(tmp_path, [url]) as gateway,
    ):
        await (await session.post(f"{gateway.url}/v1/completions", json={})).read()
        await gateway.drain()
        last = await session.post(f"{gateway.url}/v1/completions", json={})
        assert (last.status, last.headers["Connection"], await last.read()) == (200, "close", b"{}")
        with pytest.raises(OSError, match="Cannot connect"):
            await session.post(f"{gateway.url}/v1/completions", json={})


async def test_a_stream_that_began_before_a_drain_leaves_its_connection_open_for_one_more(tmp_path, session):
    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"text": "a"}]}\n\n')
        await may_end.wait()
        await response.write(b"data: [DONE]\n\n")
        return response

    may_end = asyncio.Event()
    async with fake_server(stream) as url, gateway_for(tmp_path, [url]) as gateway:
        first = await session.post(f"{gateway.url}/v1/completions", json={"stream": True})
        await gateway.drain()
        may_end.set()
        await first.read()
        last = await session.post(f"{gateway.url}/v1/completions", json={"stream": True})
        assert (first.headers.get("Connection"), last.status, last.headers["Connection"]) == (
            None,
            200,
            "close",
        )
        await last.read()
        await eventually(lambda: gateway.is_quiet, "it to be free to exit")
