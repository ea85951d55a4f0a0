"""A real gateway inside the test's process, and engines that misbehave on purpose."""

import socket
from contextlib import asynccontextmanager

from aiohttp import web

from setpoint_engine.core.wire import Load
from setpoint_gateway.config import GatewayConfig, TenantConfig, key_digest
from setpoint_gateway.engines.backend import Backend
from setpoint_gateway.engines.fleet import ProbeTiming
from setpoint_gateway.serve import running_gateway
from testkit.processes import ADMIN_TOKEN, eventually

ADMIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}


def tenant(name, **fields):
    return TenantConfig(**{"name": name, "key_digests": [key_digest(f"sk-{name}")]} | fields)


def backend_with(**fields):
    """An engine as the gateway knows it, once it has reported this load."""
    idle = {"kv_usage": 0, "is_short_of_memory": False, "requests": [], "prefill_tokens_per_second": 0}
    settings = {"gateway_only": False, "max_num_seqs": 64, "token_budget": 2048, "kv_tokens": 100_000}
    backend = Backend("http://engine", ready=True)
    backend.hear(Load(**idle | settings | fields), (), 0)
    return backend


def key_of(name):
    return {"Authorization": f"Bearer sk-{name}"} if name else {}


@asynccontextmanager
async def gateway_for(folder, urls, *, ready=None, log_to=None, **settings):
    """Yields once `ready` engines, by default all of them, take requests."""
    config, listener = folder / "gateway.json", socket.create_server(("127.0.0.1", 0))
    config.write_text(GatewayConfig(engines=urls, **settings).model_dump_json())
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with running_gateway(
        config, listener, ADMIN_TOKEN, ProbeTiming(interval=0.05, timeout=1.0), log_to
    ) as gateway:
        gateway.url, gateway.config_path = url, config
        if pool := gateway.pools.only:
            gateway.fleet, gateway.dispatcher, gateway.outcomes = pool.fleet, pool.dispatcher, pool.outcomes
        await eventually(
            lambda: (
                sum(len(pool.fleet.ready) for pool in gateway.pools)
                == (len(urls) if ready is None else ready)
            ),
            "ready engines",
        )
        yield gateway


@asynccontextmanager
async def fake_server(handle, *, ready=None):
    async def is_ready(_):
        return web.Response()

    app = web.Application()
    app.router.add_get("/ready", ready or is_ready)
    app.router.add_route("*", "/{path:.*}", handle)
    runner, listener = (
        web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1),
        socket.create_server(("127.0.0.1", 0)),
    )
    await runner.setup()
    await web.SockSite(runner, listener, backlog=1024).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await runner.cleanup()
