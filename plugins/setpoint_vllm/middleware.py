"""What `--middleware` names: the admin routes, readiness, who may come in, and draining."""

import asyncio
import atexit
import json
import logging
import math
import os
import re
import signal
from collections.abc import Mapping
from hmac import compare_digest
from typing import Any
from urllib.parse import parse_qsl

from setpoint_engine.adapter_set import sources_in
from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.lease import Lease
from setpoint_engine.core.wire import GATEWAY_HEADER, GATEWAY_ONLY_VARIABLE, NOT_READY, TENANT_HEADER
from setpoint_engine.lending import Lender, LoanEndedError, lendable, terms_in
from setpoint_engine.supervision import admin_token, stop_with_supervisor
from setpoint_engine.tracing import App, Message, Receive, Send, traced
from setpoint_vllm.adapters import adapter_set
from setpoint_vllm.channel import STILL_RUNNING, Call, Reply, SchedulerClient, error, reply
from setpoint_vllm.commit import loaded_commit
from setpoint_vllm.compatibility import can_tag_requests, why_not_tunable
from setpoint_vllm.control import fixed_knobs_reply
from setpoint_vllm.late_refusals import unless_refused
from setpoint_vllm.metrics import KnobGauges
from setpoint_vllm.tagging import Caller, current_caller, note_refusals, tag_requests, with_own_media_ids

_OPEN_PATHS = ("/health", "/metrics")
_POLL = re.compile(r'"(GET /(ready|health)|\w+ /admin/\S*) HTTP/1.1" 200')
_MOST_ADMIN_BYTES = 512 << 10  # a list of adapters at its limits
_POLL_SECONDS, _USAGE_POLLS = 0.05, 1000
_DRAINING = error(503, "the engine takes no requests: it is shutting down", NOT_READY)


class Middleware:
    def __init__(self, app: App) -> None:
        self._lender = Lender(self._set_knobs)
        self._app = traced(lendable(app, self._lender))
        self._token = admin_token()
        self._gateway_only = os.environ.get(GATEWAY_ONLY_VARIABLE) == "true"
        self._knobs = KnobGauges(self._ask)
        self._open = 0
        self._drain: asyncio.Task[None] | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._start(scope["app"].state.engine_client)
            self._adapters = adapter_set(scope["app"].state)
        elif scope["path"] == "/metrics":
            await self._knobs.refresh()
        if scope["type"] == "lifespan" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if answer := await self._own_answer(scope, headers, receive):
            return await _respond(scope, answer, send)
        self._open += 1
        context = current_caller.set(caller := Caller(headers))
        try:
            if self._takes_media and (tenant := headers.get(TENANT_HEADER)) and scope.get("method") == "POST":
                receive = _replaying(with_own_media_ids(await _read_body(receive), tenant), receive)
            if not self._is_tagging:
                return await self._app(scope, receive, send)
            if refusal := await unless_refused(self._app, scope, receive, send, caller):
                await _respond(scope, error(400, refusal), send)
            return None
        finally:
            current_caller.reset(context)
            self._open -= 1

    def _start(self, client: Any) -> None:
        self._client, self._scheduler = client, SchedulerClient(client.vllm_config)
        why, config = why_not_tunable(client.vllm_config), client.vllm_config
        self._fixed = fixed_knobs_reply(config, why) if why else None
        self._takes_media = getattr(config.model_config, "is_multimodal_model", True)
        self._commit = loaded_commit(config.model_config)
        self._is_tagging = can_tag_requests()
        if self._is_tagging:
            tag_requests(client.engine_core)
            note_refusals(client)
        atexit.register(_exit_as_failed_if_core_died, client)
        logging.getLogger("uvicorn.access").addFilter(_is_no_poll)
        # In place of vLLM's handler, which cuts open requests short.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._begin_draining)
        stop_with_supervisor(signal.SIGINT)

    def _begin_draining(self) -> None:
        async def drain() -> None:
            while self._open:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            signal.raise_signal(signal.SIGINT)  # which still has vLLM's handler

        self._drain = self._drain or asyncio.create_task(drain())

    async def _own_answer(self, scope: Message, headers: Mapping[str, str], receive: Receive) -> Reply | None:
        """None for a request that vLLM is to answer."""
        is_gateway = self._is_token(headers.get(GATEWAY_HEADER, ""))
        if scope["path"].startswith("/admin"):
            return self._admin_refusal(headers) or await self._admin(scope, receive)
        if self._drain:
            return _DRAINING
        if scope["path"] == "/ready":
            return await self._ready(tells_load=is_gateway)
        if self._gateway_only and not is_gateway:
            return error(401, "this engine takes requests only from its gateway", "invalid_api_key")
        return None

    async def _ready(self, *, tells_load: bool) -> Reply:
        if getattr(self._client, "errored", False):
            return error(503, "the engine takes no requests: it has failed", NOT_READY)
        if not tells_load:
            return reply({"status": "ok"})
        load = await self._ask(
            Call("GET", "/ready", {}, gateway_only=self._gateway_only, lent_until_crowd=self._lender.crowd)
        )
        return load if load.status == 200 else reply({"gateway_only": self._gateway_only})

    def _admin_refusal(self, headers: Mapping[str, str]) -> Reply | None:
        if not self._token:
            return error(403, "/admin is closed, because SETPOINT_ADMIN_TOKEN is not set")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not self._is_token(given.strip()):
            return error(401, "/admin needs the header `Authorization: Bearer $SETPOINT_ADMIN_TOKEN`")
        return None

    async def _admin(self, scope: Message, receive: Receive) -> Reply:
        if len(body := await _read_body(receive, _MOST_ADMIN_BYTES)) > _MOST_ADMIN_BYTES:
            return error(413, f"the body must be at most {_MOST_ADMIN_BYTES >> 10} KiB")
        query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
        call = Call(scope.get("method", ""), scope["path"], query, body)
        match call.method, call.path:  # these need no scheduler of ours
            case "PUT", "/admin/access":
                return self._set_access(body)
            case "GET", "/admin/model":
                return reply({"commit": self._commit})
            case "GET", "/admin/adapters":
                return reply(self._adapters.report())
            case "PUT", "/admin/adapters":
                return self._set_adapters(body)
            case "PUT", "/admin/probe":
                return self._fixed or await self._lend(body)
        for _ in range(_USAGE_POLLS):  # a hang-up reaches the scheduler only after its step
            if (answer := await self._ask(call)).status != STILL_RUNNING:
                break
            await asyncio.sleep(_POLL_SECONDS)
        return answer

    async def _lend(self, body: bytes) -> Reply:
        try:
            return reply(await self._lender.lend(terms_in(json.loads(body))))
        except LoanEndedError as ended:
            return error(409, str(ended))
        except (RequestError, SettingError, ValueError, RecursionError) as refusal:
            return error(400, str(refusal))

    async def _set_knobs(self, changes: dict[str, float], lease: Lease) -> None:
        query = {"lease": lease.name, "leaseSeconds": str(lease.seconds)}
        answer = await self._ask(Call("PATCH", "/admin/knobs", query, json.dumps(changes).encode()))
        if answer.status == 400:
            raise SettingError(json.loads(answer.body)["error"]["message"])

    def _set_access(self, body: bytes) -> Reply:
        try:
            asked = json.loads(body)["gatewayOnly"]
        except (ValueError, LookupError, TypeError, RecursionError):
            asked = None
        if not isinstance(asked, bool):
            return error(400, 'the body must be {"gatewayOnly": true} or {"gatewayOnly": false}')
        self._gateway_only = asked
        return reply({"gatewayOnly": asked})

    def _set_adapters(self, body: bytes) -> Reply:
        try:
            self._adapters.want(sources_in(json.loads(body)))
        except (ValueError, RecursionError) as refusal:
            return error(400, f"the body can't be used: {refusal}")
        return reply(self._adapters.report())

    async def _ask(self, call: Call) -> Reply:
        if self._fixed:
            return self._fixed
        return await self._scheduler.ask(call) or error(503, "the plugin's scheduler doesn't answer")

    def _is_token(self, given: str) -> bool:
        return bool(self._token) and compare_digest(given.encode("latin-1"), self._token.encode())


async def _read_body(receive: Receive, limit: float = math.inf) -> bytes:
    """It stops once it is past the limit."""
    body = bytearray()
    message: Message = {"more_body": True}
    while message.get("more_body") and len(body) <= limit:
        message = await receive()
        body += message.get("body", b"")
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _respond(scope: Message, answer: Reply, send: Send) -> None:
    if scope["type"] == "websocket":
        return await send({"type": "websocket.close"})
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer.body))]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    return await send({"type": "http.response.body", "body": answer.body})


def _exit_as_failed_if_core_died(client: Any) -> None:
    """vLLM would exit with 0, and the end of its log would be about something else."""
    manager = getattr(getattr(client.engine_core, "resources", None), "engine_manager", None)
    if getattr(manager, "failed_proc_name", None):
        print("error: vLLM's engine core died; its log has any traceback, and a kill leaves none", flush=True)
        os._exit(1)


def _is_no_poll(line: logging.LogRecord) -> bool:
    """A gateway asks for the load up to 20 times a second."""
    return not _POLL.search(line.getMessage())
