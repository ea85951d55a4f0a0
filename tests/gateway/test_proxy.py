import asyncio
import json
import socket

import pytest
from aiohttp import web
from yarl import URL

from setpoint_engine.core.wire import MEDIA_BODY_BYTES, TEXT_BODY_BYTES
from setpoint_gateway import serve
from setpoint_gateway.config import GatewayConfig
from setpoint_gateway.engines.fleet import ProbeTiming
from setpoint_gateway.relay import bodies, client, proxy
from setpoint_gateway.serve import running_gateway
from testkit.engines.gateways import ADMIN, fake_server, gateway_for
from testkit.engines.serving import Gate, serving
from testkit.processes import ADMIN_TOKEN, eventually

TOKEN = b'data: {"choices": [{"text": "x"}]}\n\n'
DONE = b"data: [DONE]\n\n"
FAILURE = b'data: {"error": {"type": "server_error"}}\n\n'


def post(session, gateway, **body):
    return session.post(f"{gateway.url}/v1/completions", json={"prompt": "Hello", "ignore_eos": True} | body)


async def endings(gateway):
    await eventually(lambda: not gateway.outcomes.num_open, "requests to end")
    return [outcome.ending for outcome in gateway.outcomes.report().ended]


def streaming(*parts, between=None):
    async def handle(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in parts:
            await response.write(part)
            if between:
                await between.wait()
        return response

    return handle


async def never(_):
    await asyncio.Event().wait()


async def test_a_real_engine_answers_through_it(tiny_model, tmp_path, session):
    with serving(tiny_model, served_model_names=("org/tiny",)) as engine:
        async with gateway_for(tmp_path, [engine.url]) as gateway:
            whole = await (await post(session, gateway, temperature=0)).json()
            *events, done = (await (await post(session, gateway, temperature=0, stream=True)).text()).split(
                "\n\n"
            )[:-1]
            assert (
                "".join(json.loads(event[6:])["choices"][0]["text"] for event in events)
                == whole["choices"][0]["text"]
            )
            assert done == "data: [DONE]"
            assert (await (await post(session, gateway, n=0)).json())["error"]["param"] == "n"
            for name in ("org/tiny", "org%2Ftiny"):
                assert (await session.get(URL(f"{gateway.url}/v1/models/{name}", encoded=True))).status == 200
            assert (await post(session, gateway, prompt="x" * TEXT_BODY_BYTES)).status == 413
            assert await endings(gateway) == ["ok", "ok", "rejected", "rejected"]
            assert gateway.outcomes.report().ended[-1].engine is None


@pytest.mark.parametrize("stream", [True, False])
async def test_a_hang_up_reaches_the_engine_whether_running_or_queued(tiny_model, tmp_path, session, stream):
    async def read():
        await (await post(session, gateway, max_tokens=4000, stream=stream)).read()

    with serving(tiny_model, seqs=1) as engine:
        gate = Gate(engine.engine)
        gate.allow(3)
        async with gateway_for(tmp_path, [engine.url]) as gateway:
            requests = [asyncio.create_task(read()) for _ in range(2)]
            await eventually(lambda: engine.load()[:2] == (1, 1), "one to run and one to wait")
            for request in requests:
                request.cancel()
            await eventually(lambda: engine.engine.is_idle, "the hang-ups to arrive")
            gate.open()
            await eventually(lambda: engine.load() == (0, 0, 0), "the engine to empty")
            assert await endings(gateway) == ["abandoned"] * 2


async def test_tokens_pass_as_they_come_and_streams_spread_with_no_pool_limit(tmp_path, session):
    finish = asyncio.Event()
    handle = streaming(TOKEN, DONE, between=finish)
    async with (
        fake_server(handle) as one,
        fake_server(handle) as other,
        gateway_for(tmp_path, [one, other]) as gateway,
    ):
        responses = await asyncio.gather(*(post(session, gateway) for _ in range(240)))
        assert {await response.content.readexactly(len(TOKEN)) for response in responses} == {TOKEN}
        assert [len(backend.deadlines) for backend in gateway.fleet.ready] == [120, 120]
        finish.set()
        assert {await response.content.read() for response in responses} == {DONE}


async def test_a_busy_engine_is_passed_over(tmp_path, session):
    async with (
        fake_server(streaming(TOKEN, between=asyncio.Event())) as busy,
        fake_server(streaming(DONE)) as idle,
        gateway_for(tmp_path, [busy]) as gateway,
    ):
        held = await post(session, gateway)
        gateway.config_path.write_text(GatewayConfig(engines=[busy, idle]).model_dump_json())
        await eventually(lambda: len(gateway.fleet.ready) == 2, "the new engine")
        assert [await (await post(session, gateway)).read() for _ in range(4)] == [DONE] * 4
        held.close()


async def refuse(_):
    return web.Response(status=503)


async def hang_up(request):
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize("fault", [refuse, hang_up, streaming(), streaming(FAILURE)])
async def test_a_request_that_has_no_answer_yet_moves_to_another_engine(tmp_path, session, fault):
    async with fake_server(fault) as bad, fake_server(streaming(TOKEN, DONE)) as good:
        async with gateway_for(tmp_path, [bad, good]) as gateway:
            for _ in range(24):  # ties fall at random
                assert await (await post(session, gateway)).read() == TOKEN + DONE


async def test_an_engine_that_accepts_and_never_answers_is_given_up(tmp_path, session):
    frozen = asyncio.Event()

    async def freeze(request):
        frozen.set()
        await never(request)

    async def ready(request):
        return await never(request) if frozen.is_set() else web.Response()

    async with fake_server(freeze, ready=ready) as hung, fake_server(streaming(DONE)) as good:
        async with gateway_for(tmp_path, [hung, good]) as gateway:
            responses = await asyncio.gather(*(post(session, gateway) for _ in range(4)))
            assert frozen.is_set() and [await response.read() for response in responses] == [DONE] * 4


async def test_a_stream_that_is_cut_ends_in_an_error_event(tmp_path, session):
    async with (
        fake_server(streaming(TOKEN, TOKEN[:12])) as engine,
        gateway_for(tmp_path, [engine]) as gateway,
    ):
        text = await (await post(session, gateway)).read()
        assert (
            json.loads(text.removeprefix(TOKEN + b"data: "))["error"]["message"]
            == "the engine failed in mid-answer"
        )
        assert await endings(gateway) == ["failed"]


async def test_a_stream_that_fails_before_its_answer_is_not_charged(tmp_path, session):
    async with (
        fake_server(streaming(b": usage 9,0,0\n\n" + FAILURE)) as engine,
        gateway_for(tmp_path, [engine]) as gateway,
    ):
        assert (await post(session, gateway)).status == 502
        metrics = await (await session.get(f"{gateway.url}/metrics")).text()
        assert 'tenant_tokens_total{kind="prompt",tenant=""} 0.0' in metrics


async def test_with_no_ready_engine_it_sheds(tmp_path, session):
    async with (
        fake_server(never, ready=refuse) as loading,
        gateway_for(tmp_path, [loading], ready=0) as gateway,
    ):
        response = await post(session, gateway)
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert [(await session.get(f"{gateway.url}/{path}")).status for path in ("health", "ready")] == [
            200,
            503,
        ]
        assert (
            'setpoint_gateway_requests_total{ending="shed"} 1'
            in await (await session.get(f"{gateway.url}/metrics")).text()
        )


@pytest.mark.parametrize("route", ["completions", "models"])
async def test_a_handover_loses_no_request_to_a_successor_not_yet_seen_ready(tmp_path, session, route):
    was_turned_away = asyncio.Event()

    async def drain(_):
        was_turned_away.set()
        return web.Response(status=503, body=b'{"error":{"code":"not_ready"}}')

    async def probe_successor(_):
        return web.Response(status=200 if was_turned_away.is_set() else 503)

    async def answer(_):
        return web.json_response({})

    async with (
        fake_server(drain) as old,
        fake_server(answer, ready=probe_successor) as new,
        gateway_for(tmp_path, [old, new], ready=1) as gateway,
    ):
        asking = post(session, gateway) if route == "completions" else session.get(f"{gateway.url}/v1/models")
        assert (await asking).status == 200


async def test_admin_routes_never_pass_and_bodies_are_limited(tmp_path, session):
    seen = []

    async def record(request):
        seen.append(request.path)
        return web.Response()

    async with fake_server(record) as engine, gateway_for(tmp_path, [engine]) as gateway:
        for path in (
            "admin/knobs",
            "v1/../admin/knobs",
            "v1/models/../../admin/knobs",
            "v1/models/a/%2e%2e/%2e%2e/%2e%2e/admin",
        ):
            assert (
                await session.get(URL(f"{gateway.url}/{path}", encoded=True), headers=ADMIN)
            ).status == 404
        assert (await session.get(f"{gateway.url}/admin/outcomes")).status == 401
        assert (await post(session, gateway, prompt="x" * MEDIA_BODY_BYTES)).status == 413
        assert seen == []


async def test_a_slow_body_is_refused(tmp_path, session, monkeypatch):
    async def trickle():
        yield b"{"
        await never(None)

    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.1)
    async with gateway_for(tmp_path, []) as gateway:
        assert (await session.post(f"{gateway.url}/v1/completions", data=trickle())).status == 408


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"])
async def test_headers_that_keep_trickling_are_cut_off(tmp_path, monkeypatch, before):
    monkeypatch.setattr(serve, "HEADER_SECONDS", 0.5)
    async with gateway_for(tmp_path, []) as gateway:
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(gateway.url).port)
        writer.write(before + b"POST /v1/completions HTTP/1.1\r\nX-Slow: ")
        reading = asyncio.create_task(reader.read())

        def is_closed():
            writer.write(b"x")
            return reading.done()

        await eventually(is_closed, "the gateway to hang up")
        writer.close()
        assert reading.exception() or reading.result().count(b"HTTP/1.") == bool(before)


async def test_the_limit_on_headers_cuts_no_slow_answer(tmp_path, session, monkeypatch):
    monkeypatch.setattr(serve, "HEADER_SECONDS", 0.5)
    go_on = asyncio.Event()
    async with (
        fake_server(streaming(TOKEN, DONE, between=go_on)) as engine,
        gateway_for(tmp_path, [engine]) as gateway,
        post(session, gateway) as reply,
    ):
        await asyncio.sleep(1)
        go_on.set()
        assert await reply.read() == TOKEN + DONE


async def test_a_stream_leaves_its_connection_to_the_engine_open(tmp_path, session, monkeypatch):
    monkeypatch.setattr(proxy, "_LAST_BYTES_SECONDS", 30)
    transports = []

    async def ends_late(request):
        transports.append(request.transport)
        response = await streaming(TOKEN, DONE)(request)
        await asyncio.sleep(0.1)
        return response

    async with fake_server(ends_late) as engine, gateway_for(tmp_path, [engine]) as gateway:
        assert await (await post(session, gateway)).read() == TOKEN + DONE
        await asyncio.sleep(0.1)
        assert not transports[0].is_closing()


async def test_an_engine_that_lingers_after_its_last_event_holds_up_no_one(tmp_path, session):
    async with (
        fake_server(streaming(TOKEN + DONE, between=asyncio.Event())) as engine,
        gateway_for(tmp_path, [engine]) as gateway,
    ):
        assert await (await post(session, gateway)).read() == TOKEN + DONE
        assert await endings(gateway) == ["ok"]


@pytest.mark.parametrize("kind", ["text/event-stream", "application/json"])
async def test_a_client_that_never_reads_holds_back_the_engine_and_is_dropped(
    tmp_path, session, monkeypatch, kind
):
    event, written = b"data: %b\n\n" % (b"x" * 65528), 0

    async def endless(request):
        nonlocal written
        response = web.StreamResponse(headers={"Content-Type": kind, "Content-Length": str(1 << 30)})
        await response.prepare(request)
        while True:
            await response.write(event)
            written += len(event)

    monkeypatch.setattr(client, "STALL_SECONDS", 0.3)
    async with fake_server(endless) as engine, gateway_for(tmp_path, [engine]) as gateway:
        async with post(session, gateway):
            assert await endings(gateway) == ["abandoned"]
    assert written < 64 << 20  # which leaves room for the sockets' own buffers


async def test_a_long_whole_answer_passes_unchanged(tmp_path, session):
    answer = {"text": "x" * 3_000_000}

    async def respond(_):
        return web.json_response(answer)

    async with fake_server(respond) as engine, gateway_for(tmp_path, [engine]) as gateway:
        assert [await (await post(session, gateway)).json() for _ in range(2)] == [answer] * 2
        assert await endings(gateway) == ["ok", "ok"]


async def test_a_new_gateway_takes_no_request_before_it_has_heard_from_its_engines(tmp_path, session):
    async def slowly_ready(_):
        await asyncio.sleep(0.3)
        return web.Response()

    config, listener = tmp_path / "gateway.json", socket.create_server(("127.0.0.1", 0))
    async with fake_server(streaming(TOKEN, DONE), ready=slowly_ready) as engine:
        config.write_text(GatewayConfig(engines=[engine]).model_dump_json())
        async with running_gateway(config, listener, ADMIN_TOKEN, ProbeTiming(timeout=60)) as gateway:
            gateway.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            assert await (await post(session, gateway, stream=True)).read() == TOKEN + DONE
