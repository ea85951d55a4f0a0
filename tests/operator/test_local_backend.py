"""The local back end on a disk that is full, and with a process that hangs."""

import asyncio
import errno
import os
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import GatewayConfig
from setpoint_operator.local import child as child_module
from setpoint_operator.local.backend import LocalBackend
from setpoint_operator.local.child import Child
from setpoint_operator.local.gateway import GatewayProcess
from setpoint_operator.local.store import Saved, Store
from setpoint_operator.manifest import parse_spec
from setpoint_operator.spec.gateway import FrontSpec
from setpoint_operator.status import Status
from testkit.engines.gateways import tenant
from testkit.engines.serving import Http
from testkit.processes import eventually, free_port, wait_for

SPEC = {"model": "/never/loaded"}


def no_space(_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
async def backend(tmp_path, session, monkeypatch):
    (tmp_path / "chat").mkdir()
    saved, before = Saved("chat", 1, {}, Status()), set(psutil.Process().children())
    backend = LocalBackend(Store(tmp_path), saved, session, "127.0.0.1", free_port(), print)
    await backend.ensure(parse_spec(SPEC), Knobs())
    monkeypatch.setattr(os, "fsync", no_space)
    for process in set(psutil.Process().children()) - before:
        process.kill()
    await eventually(lambda: not any(child.is_alive for child in backend.children), "the children to die")
    yield backend
    for child in backend.children:
        child.close()


async def test_an_engine_comes_back_where_the_gateway_looks_for_it(backend):
    urls = [child.url for child in backend.children]
    await backend.ensure(parse_spec(SPEC), Knobs())
    assert [child.url for child in backend.children if child.is_alive] == urls


async def test_the_gateway_comes_back_though_an_edit_cannot_reach_it(backend):
    with pytest.raises(OSError, match="No space"):
        await backend.ensure(
            parse_spec(SPEC | {"slo": {"latency": "1s"}, "gateway": {"shedding": "Always"}}), Knobs()
        )
    assert [child.is_alive for child in backend.children] == [True, True]


async def test_a_key_is_revoked_though_nothing_can_be_written(tmp_path, session, monkeypatch):
    async def until(key, status):
        async with asyncio.timeout(60):
            while await asyncio.to_thread(status_with, key) != status:  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    def status_with(key):
        with suppress(OSError):
            return Http(gateway.child.url).call("GET", "/v1/models", token=key).status

    gateway = GatewayProcess(tmp_path, session, "127.0.0.1", None, "token")
    both, one = (GatewayConfig(pools=[], tenants=list(map(tenant, names))) for names in ("ab", "a"))
    try:
        await gateway.ensure(both, FrontSpec(), {})
        await until("sk-b", 200)
        monkeypatch.setattr(os, "fsync", no_space)
        with pytest.raises(OSError, match="No space"):
            await gateway.tell(one)
        assert (status_with("sk-a"), status_with("sk-b")) == (200, 401)
        await gateway.tell(both)
        assert status_with("sk-b") == 200
    finally:
        gateway.child.close()


def test_one_that_hangs_while_it_drains_is_given_up(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(child_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    engine = Child("engine", lambda _: ["sh", "-c", "kill -STOP $$"], tmp_path / "log", None, None)
    before = set(psutil.Process().children())
    engine.keep_running({})
    try:
        (process,) = set(psutil.Process().children()) - before
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "it to stop")
        engine.drain()
        assert not engine.has_drained
        clock.now = 45
        assert engine.has_drained
    finally:
        engine.close()
