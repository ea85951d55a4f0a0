"""The plugin in someone else's vLLM. It adds three admin routes, and changes no request or answer.

vLLM calls `register` in each of its processes, so their command needs no new flag.
"""

import asyncio
import json
import os
import secrets
import time
from functools import wraps
from importlib import import_module
from typing import Any

from setpoint_engine.tracing import App, Message, Receive, Send
from setpoint_vllm.admin import Schedulers, admin_call, headers_of, keep_polls_out_of_the_log, respond
from setpoint_vllm.channel import KEY_VARIABLE, Call, logger
from setpoint_vllm.compatibility import why_not_tunable
from setpoint_vllm.scheduler import build_attached_scheduler

_ROUTES = ("/admin/claim", "/admin/knobs", "/admin/records")
_SHEDDING = (429, 503)  # as under --max-num-queued-reqs
_TELLING_SECONDS = 0.5


def register() -> None:
    try:
        os.environ.setdefault(KEY_VARIABLE, secrets.token_hex())  # for the processes that it starts
        _wrap_the_scheduler(import_module("vllm.config").SchedulerConfig)
        _wrap_the_app(import_module("fastapi").FastAPI)
    except Exception:
        logger.exception("Setpoint isn't attached, and vLLM goes on without it")


def _wrap_the_scheduler(settings_class: Any) -> None:
    @wraps(choose := settings_class.get_scheduler_cls)
    def choose_ours(settings: Any) -> Any:
        return choose(settings) if settings.scheduler_cls else build_attached_scheduler

    settings_class.get_scheduler_cls = choose_ours


def _wrap_the_app(app_class: Any) -> None:
    """At FastAPI's own seam, since vLLM has often moved the function that builds its app."""
    build = app_class.build_middleware_stack
    app_class.build_middleware_stack = lambda app: Onlooker(build(app))


class Onlooker:
    def __init__(self, app: App) -> None:
        self._app = app
        self._schedulers: Schedulers | None = None  # in any app but vLLM's own, it stays so
        self._shed_at: list[float] = []
        self._telling: asyncio.Task[None] | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._start(getattr(scope["app"].state, "engine_client", None))
        if not (scope["type"] == "http" and (schedulers := self._schedulers)):
            return await self._app(scope, receive, send)
        if scope["path"] in _ROUTES:
            call = await admin_call(scope, headers_of(scope), receive)
            return await respond(scope, await schedulers.ask(call) if isinstance(call, Call) else call, send)

        async def send_noting(message: Message) -> None:
            if message.get("status") in _SHEDDING:
                self._shed_at.append(time.monotonic())
                self._telling = self._telling or asyncio.create_task(self._tell_of_shedding(schedulers))
            await send(message)

        return await self._app(scope, receive, send_noting if scope["method"] == "POST" else send)

    def _start(self, client: Any) -> None:
        try:
            if client:
                self._schedulers = Schedulers(client, _why_not(client.vllm_config))
                keep_polls_out_of_the_log()
        except Exception:
            logger.exception("Setpoint isn't attached, and vLLM goes on without it")

    async def _tell_of_shedding(self, schedulers: Schedulers) -> None:
        """Those requests never reach a scheduler, whose records are what the tuner reads."""
        await asyncio.sleep(_TELLING_SECONDS)
        ages = [time.monotonic() - each for each in self._shed_at]
        self._shed_at, self._telling = [], None
        await schedulers.ask_first(Call("POST", "/shed", {}, json.dumps(ages).encode()))


def _why_not(config: Any) -> str | None:
    if theirs := config.scheduler_config.scheduler_cls:
        name = getattr(theirs, "__name__", theirs)
        return f"it has another scheduler class, {name}; remove --scheduler-cls, if it can do without"
    return why_not_tunable(config)
