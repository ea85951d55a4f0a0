"""What `--middleware` names: the admin routes, readiness, who may come in, and draining."""

import asyncio
import atexit
import json
import os
import signal
from collections.abc import Mapping
from typing import Any

from setpoint_engine.adapter_set import sources_in
from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.lease import Lease
from setpoint_engine.core.wire import GATEWAY_HEADER, GATEWAY_ONLY_VARIABLE, NOT_READY, TENANT_HEADER
from setpoint_engine.lending import Lender, LoanEndedError, lendable, terms_in
from setpoint_engine.supervision import stop_with_supervisor
from setpoint_engine.tracing import App, Message, Receive, Send, traced
from setpoint_vllm.adapters import adapter_set
from setpoint_vllm.admin import (
    Schedulers,
    admin_call,
    headers_of,
    is_token,
    keep_polls_out_of_the_log,
    read_body,
    respond,
)
from setpoint_vllm.channel import STILL_RUNNING, Call, Reply, error, reply
from setpoint_vllm.commit import loaded_commit
from setpoint_vllm.compatibility import can_tag_requests, why_not_tunable
from setpoint_vllm.late_refusals import unless_refused
from setpoint_vllm.metrics import KnobGauges
from setpoint_vllm.tagging import Caller, current_caller, note_refusals, tag_requests, with_own_media_ids

_OPEN_PATHS = ("/health", "/metrics")
_POLL_SECONDS, _USAGE_POLLS = 0.05, 1000
_DRAINING = error(503, "the engine takes no requests: it is shutting down", NOT_READY)


class Middleware:
    def __init__(self, app: App) -> None:
        self._lender = Lender(self._set_knobs)
        self._app = traced(lendable(app, self._lender))
        self._gateway_only = os.environ.get(GATEWAY_ONLY_VARIABLE) == "true"
        self._knobs = KnobGauges(lambda call: self._schedulers.ask(call))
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
        headers = headers_of(scope)
        if answer := await self._own_answer(scope, headers, receive):
            return await respond(scope, answer, send)
        self._open += 1
        context = current_caller.set(caller := Caller(headers))
        try:
            if self._takes_media and (tenant := headers.get(TENANT_HEADER)) and scope.get("method") == "POST":
                receive = _replaying(with_own_media_ids(await read_body(receive), tenant), receive)
            if not self._is_tagging:
                return await self._app(scope, receive, send)
            if refusal := await unless_refused(self._app, scope, receive, send, caller):
                await respond(scope, error(400, refusal), send)
            return None
        finally:
            current_caller.reset(context)
            self._open -= 1

    def _start(self, client: Any) -> None:
        self._client, config = client, client.vllm_config
        self._schedulers: Schedulers = Schedulers(client, why_not_tunable(config))
        self._takes_media = getattr(config.model_config, "is_multimodal_model", True)
        self._commit = loaded_commit(config.model_config)
        self._is_tagging = can_tag_requests()
        if self._is_tagging:
            tag_requests(client.engine_core)
            note_refusals(client)
        atexit.register(_exit_as_failed_if_core_died, client)
        keep_polls_out_of_the_log()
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
        is_gateway = is_token(headers.get(GATEWAY_HEADER, ""))
        if scope["path"].startswith("/admin"):
            call = await admin_call(scope, headers, receive)
            return await self._admin(call) if isinstance(call, Call) else call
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
        load = await self._schedulers.ask(
            Call("GET", "/ready", {}, gateway_only=self._gateway_only, lent_until_crowd=self._lender.crowd)
        )
        return load if load.status == 200 else reply({"gateway_only": self._gateway_only})

    async def _admin(self, call: Call) -> Reply:
        match call.method, call.path:  # these need no scheduler of ours
            case "PUT", "/admin/access":
                return self._set_access(call.body)
            case "GET", "/admin/model":
                return reply({"commit": self._commit})
            case "GET", "/admin/adapters":
                return reply(self._adapters.report())
            case "PUT", "/admin/adapters":
                return self._set_adapters(call.body)
            case "PUT", "/admin/probe":
                return self._schedulers.fixed or await self._lend(call.body)
        for _ in range(_USAGE_POLLS):  # a hang-up reaches the scheduler only after its step
            if (answer := await self._schedulers.ask(call)).status != STILL_RUNNING:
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
        answer = await self._schedulers.ask(
            Call("PATCH", "/admin/knobs", query, json.dumps(changes).encode())
        )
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


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _exit_as_failed_if_core_died(client: Any) -> None:
    """vLLM would exit with 0, and the end of its log would be about something else."""
    manager = getattr(getattr(client.engine_core, "resources", None), "engine_manager", None)
    if getattr(manager, "failed_proc_name", None):
        print("error: vLLM's engine core died; its log has any traceback, and a kill leaves none", flush=True)
        os._exit(1)
