"""Carries admin requests from vLLM's HTTP process to its scheduler's.

vLLM's own calls between the two wait for a step to end, which can be longer than a probe will wait. So a
socket is tried first, and those calls serve where there are several schedulers or HTTP processes.
"""

import asyncio
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple

from setpoint_engine.supervision import admin_token

logger = logging.getLogger("vllm.setpoint")

STILL_RUNNING = 409
KEY_VARIABLE = "SETPOINT_CHANNEL_KEY"  # in place of an admin token that may change
_CORE_METHOD, _LONGEST_STEP_SECONDS = "answer_setpoint", 30
_BROKEN = (OSError, EOFError, AuthenticationError)


class Call(NamedTuple):
    method: str
    path: str
    query: Mapping[str, str]
    body: bytes = b""
    gateway_only: bool = False
    lent_until_crowd: float | None = None


class Reply(NamedTuple):
    status: int
    body: bytes


def reply(content: object, status: int = 200) -> Reply:
    def as_fields(record: Any) -> dict[str, object]:
        return {field.name: getattr(record, field.name) for field in fields(record)}

    return Reply(status, json.dumps(content, default=as_fields, separators=(",", ":")).encode())


def error(status: int, message: str, code: str | None = None) -> Reply:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return reply({"error": {"message": message, "type": kind, "param": None, "code": code}}, status)


def listen(config: Any, answer: Callable[[Call], Reply]) -> None:
    if not _key():  # the admin routes are closed
        return

    def answer_safely(call: Call) -> Reply:
        try:
            return answer(call)
        except Exception:
            logger.exception("%s %s failed", call.method, call.path)
            return error(500, "the server failed on this request; its log has the cause")

    def answer_between_steps(_: object, text: str) -> str:
        call = Call(*json.loads(text))
        status, body = answer_safely(call._replace(body=str(call.body).encode("latin-1")))
        return f"{status} {body.decode()}"

    def converse(connection: "Connection[Reply, Call]") -> None:
        with suppress(*_BROKEN), connection:
            while True:
                connection.send(answer_safely(connection.recv()))

    def serve(listener: Listener) -> None:
        while True:
            with suppress(*_BROKEN):
                threading.Thread(target=converse, args=[listener.accept()], daemon=True).start()

    if core := sys.modules.get("vllm.v1.engine.core"):
        setattr(core.EngineCore, _CORE_METHOD, answer_between_steps)
    with suppress(OSError):  # another rank has the address, so no one will call it
        listener = Listener(_address(config), authkey=_key())
        threading.Thread(target=serve, args=[listener], name="setpoint", daemon=True).start()


class SchedulerClient:
    def __init__(self, client: Any) -> None:
        self._config, self._core = client.vllm_config, client.engine_core
        self._thread = ThreadPoolExecutor(1, "setpoint")
        self._connection: Connection[Call, Reply] | None = None

    @property
    def ranks(self) -> int:
        return len(getattr(self._core, "core_engines", [None]))

    async def ask(self, call: Call, rank: int = 0) -> Reply:
        if self.ranks == 1:
            with suppress(*_BROKEN):
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._by_socket, call)
        try:
            text = json.dumps(call, default=lambda body: body.decode("latin-1"))
            engine = self._core.core_engines[rank]
            asking = self._core._call_utility_async(_CORE_METHOD, text, engine=engine)
            status, _, body = (await asyncio.wait_for(asking, _LONGEST_STEP_SECONDS)).partition(" ")
        except Exception:  # vLLM raises what the other process did
            return error(503, "the plugin's scheduler doesn't answer")
        return Reply(int(status), body.encode())

    def _by_socket(self, call: Call) -> Reply:
        try:
            self._connection = self._connection or Client(_address(self._config), authkey=_key())
            self._connection.send(call)
            return self._connection.recv()
        except _BROKEN:
            self._connection = None
            raise


def _key() -> bytes:
    return (os.environ.get(KEY_VARIABLE) or admin_token()).encode()


def _address(config: Any) -> str:
    return f"\0setpoint-{config.instance_id}"  # an abstract socket, which leaves no file behind
