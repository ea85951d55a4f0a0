"""Carries admin requests from vLLM's HTTP process to its scheduler's.

vLLM's own calls between the two wait for a step to end, which can be longer than a probe will wait.
"""

import asyncio
import json
import logging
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
    if not admin_token():  # the admin routes are closed
        return
    listener = Listener(_address(config), authkey=admin_token().encode())

    def answer_safely(call: Call) -> Reply:
        try:
            return answer(call)
        except Exception:
            logger.exception("%s %s failed", call.method, call.path)
            return error(500, "the server failed on this request; its log has the cause")

    def serve() -> None:
        while True:
            with suppress(*_BROKEN), listener.accept() as connection:
                while True:
                    connection.send(answer_safely(connection.recv()))

    threading.Thread(target=serve, name="setpoint", daemon=True).start()


class SchedulerClient:
    def __init__(self, config: Any) -> None:
        self._config = config
        self._thread = ThreadPoolExecutor(1, "setpoint")
        self._connection: Connection[Call, Reply] | None = None

    async def ask(self, call: Call) -> Reply | None:
        """None if no scheduler of ours answers."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, call)

    def _ask(self, call: Call) -> Reply | None:
        try:
            self._connection = self._connection or Client(
                _address(self._config), authkey=admin_token().encode()
            )
            self._connection.send(call)
            return self._connection.recv()
        except _BROKEN:
            self._connection = None
            return None


def _address(config: Any) -> str:
    return f"\0setpoint-{config.instance_id}"  # an abstract socket, which leaves no file behind
