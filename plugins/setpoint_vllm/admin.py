"""What both middlewares share: who may use `/admin`, and passing it on to the schedulers."""

import logging
import math
import re
from collections.abc import Mapping
from hmac import compare_digest
from typing import Any
from urllib.parse import parse_qsl

from setpoint_engine.core.wire import GATEWAY_HEADER
from setpoint_engine.supervision import admin_token
from setpoint_engine.tracing import Message, Receive, Send
from setpoint_vllm.channel import Call, Reply, SchedulerClient, error
from setpoint_vllm.control import fixed_knobs_reply
from setpoint_vllm.ranks import ask_all

_POLL = re.compile(r'"(GET /(ready|health)|\w+ /admin/\S*) HTTP/1.1" 200')
_MOST_ADMIN_BYTES = 512 << 10  # a list of adapters at its limits


class Schedulers:
    """Of one engine. With a reason `why_not` they can be tuned, every answer gives that."""

    def __init__(self, client: Any, why_not: str | None) -> None:
        self.fixed = fixed_knobs_reply(client.vllm_config, why_not) if why_not else None
        self._client = SchedulerClient(client)
        self._is_moe = bool(getattr(client.vllm_config.model_config, "is_moe", False))

    async def ask(self, call: Call) -> Reply:
        if self.fixed or self._client.ranks == 1:
            return await self.ask_first(call)
        return await ask_all(self._client.ask, call, self._client.ranks, in_lockstep=self._is_moe)

    async def ask_first(self, call: Call) -> Reply:
        return self.fixed or await self._client.ask(call)


def headers_of(scope: Message) -> dict[str, str]:
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


def is_token(given: str) -> bool:
    return bool(token := admin_token()) and compare_digest(given.encode("latin-1"), token.encode())


async def admin_call(scope: Message, headers: Mapping[str, str], receive: Receive) -> Call | Reply:
    """Or its refusal. The API server's proxy drops Authorization, so the gateway's header also serves."""
    if not admin_token():
        return error(403, "/admin is closed, because SETPOINT_ADMIN_TOKEN is not set")
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if not is_token(given.strip() if scheme.lower() == "bearer" else headers.get(GATEWAY_HEADER, "")):
        return error(401, "/admin needs the header `Authorization: Bearer $SETPOINT_ADMIN_TOKEN`")
    if len(body := await read_body(receive, _MOST_ADMIN_BYTES)) > _MOST_ADMIN_BYTES:
        return error(413, f"the body must be at most {_MOST_ADMIN_BYTES >> 10} KiB")
    query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
    return Call(scope.get("method", ""), scope["path"], query, body)


async def read_body(receive: Receive, limit: float = math.inf) -> bytes:
    """It stops once it is past the limit."""
    body = bytearray()
    message: Message = {"more_body": True}
    while message.get("more_body") and len(body) <= limit:
        message = await receive()
        body += message.get("body", b"")
    return bytes(body)


async def respond(scope: Message, answer: Reply, send: Send) -> None:
    if scope["type"] == "websocket":
        return await send({"type": "websocket.close"})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer.body))]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    return await send({"type": "http.response.body", "body": answer.body})


def keep_polls_out_of_the_log() -> None:
    """A gateway asks for the load up to 20 times a second."""
    logging.getLogger("uvicorn.access").addFilter(lambda line: not _POLL.search(line.getMessage()))
