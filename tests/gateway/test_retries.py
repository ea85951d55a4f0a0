"""A request that engines fail on must not take the others down."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from aiohttp import web

from testkit.engines.gateways import fake_server, gateway_for, key_of, tenant
from testkit.processes import eventually

# As vLLM 0.32 begins a stream of Messages whose schema has a $ref to nowhere.
WRAPPED = "{'error': {'message': 'Invalid JSON schema', 'type': 'BadRequestError', 'code': 400}}"


async def fail(_):
    return web.Response(status=500)


async def crash(request):
    request.transport.abort()
    return web.Response()


@asynccontextmanager
async def fleet_of_16(folder, handle, **settings):
    async def counted(request):
        if request.method != "POST":
            return web.Response(status=404)
        attempts.append(request.host)
        return await handle(request)

    attempts = []
    async with AsyncExitStack() as stack:
        urls = [await stack.enter_async_context(fake_server(counted)) for _ in range(16)]
        async with gateway_for(folder, urls, **settings) as gateway:
            yield gateway, attempts


async def ended(gateway):
    await eventually(lambda: not gateway.outcomes.num_open, "requests to end")
    return [(each.ending, each.reason) for each in gateway.outcomes.report().ended]


@pytest.mark.parametrize(("fault", "most"), [(fail, 3), (crash, 2)])
async def test_a_request_is_tried_on_few_engines(tmp_path, session, fault, most):
    async with fleet_of_16(tmp_path, fault) as (gateway, attempts):
        assert (await session.post(f"{gateway.url}/v1/completions", json={})).status >= 500
        assert len(attempts) == len(set(attempts)) == most
        assert await ended(gateway) == [("failed", "engine_failed")]


async def test_a_tenant_whose_retries_keep_failing_loses_them_and_no_other_does(tmp_path, session):
    async with fleet_of_16(tmp_path, fail, tenants=[tenant("a"), tenant("b")]) as (gateway, attempts):
        tries = []
        for who in "a" * 10 + "b":
            attempts.clear()
            await session.post(f"{gateway.url}/v1/completions", json={}, headers=key_of(who))
            tries.append(len(attempts))
    assert tries == [3] * 5 + [1] * 5 + [3]


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("/v1/messages", {"type": "error", "error": {"type": "internal_error", "message": WRAPPED}}),
        ("/v1/responses", {"type": "error", "error": {"type": "BadRequestError", "code": 400}}),
    ],
)
async def test_a_stream_that_begins_with_the_clients_own_fault_is_tried_once(tmp_path, session, path, error):
    async def refuse(_):
        return web.Response(
            text=f"event: error\ndata: {json.dumps(error)}\n\n", content_type="text/event-stream"
        )

    async with fleet_of_16(tmp_path, refuse) as (gateway, attempts):
        assert "error" in await (await session.post(gateway.url + path, json={"stream": True})).text()
        assert (len(attempts), await ended(gateway)) == (1, [("rejected", None)])
