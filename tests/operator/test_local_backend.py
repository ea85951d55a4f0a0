"""The local back end on a disk that is full."""

import errno
import os

import psutil
import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.local.backend import LocalBackend
from setpoint_operator.local.store import Saved, Store
from setpoint_operator.manifest import parse_spec
from setpoint_operator.status import Status
from tests.support.processes import eventually, free_port

SPEC = {"model": "/never/loaded"}


@pytest.fixture
async def backend(tmp_path, session, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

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
