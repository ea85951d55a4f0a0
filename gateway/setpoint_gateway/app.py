"""The gateway's routes."""

import time
from hmac import compare_digest
from typing import get_args

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from pydantic_core import to_json

from setpoint_gateway.errors import error_response
from setpoint_gateway.fleet import Fleet
from setpoint_gateway.outcomes import Ending, Outcome, OutcomeLog
from setpoint_gateway.proxy import Exchange

MAX_BODY_BYTES = 4 << 20


class Gateway:
    def __init__(self, fleet: Fleet, session: aiohttp.ClientSession, admin_token: str) -> None:
        self.draining = False
        self.outcomes = OutcomeLog()
        self.fleet = fleet
        self._session = session
        self._admin_token = admin_token

        registry = self._registry = CollectorRegistry()
        ended = Counter(
            "setpoint_gateway_requests", "Requests, by how they ended.", ["ending"], registry=registry
        )
        self._ended = {ending: ended.labels(ending) for ending in get_args(Ending)}
        self._latency = Histogram(
            "setpoint_gateway_request_seconds",
            "From arrival to the end of a whole answer.",
            buckets=(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640),
            registry=registry,
        )
        open_requests = Gauge("setpoint_gateway_open_requests", "Requests in flight.", registry=registry)
        open_requests.set_function(lambda: self.outcomes.num_open)
        ready_engines = Gauge(
            "setpoint_gateway_ready_engines", "Engines that take requests.", registry=registry
        )
        ready_engines.set_function(lambda: len(fleet.ready))

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_routing_errors_as_json])
        # Named one by one: with a wildcard, a path such as /v1/../admin could reach an engine.
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_post("/v1/chat/completions", self._generate)
        app.router.add_get("/v1/models", self._look_up)
        app.router.add_get(r"/v1/models/{name:\w[\w.-]*(?:(?:/|%2[Ff])\w[\w.-]*)*}", self._look_up)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/admin/outcomes", self._read_outcomes)
        return app

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        outcome = Outcome()
        exchange = Exchange(request, outcome, self.fleet, self._session)
        self.outcomes.open(outcome)
        try:
            return await exchange.run()
        finally:
            self.outcomes.close(outcome, exchange.ending)
            self._ended[exchange.ending].inc()
            if exchange.ending == "ok":
                self._latency.observe(time.monotonic() - outcome.arrival)

    async def _look_up(self, request: web.Request) -> web.StreamResponse:
        return await Exchange(request, Outcome(), self.fleet, self._session).run()

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, _: web.Request) -> web.Response:
        if self.draining or not self.fleet.ready:
            return error_response(503, "it is shutting down" if self.draining else "no engine is ready")
        return web.json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def _read_outcomes(self, request: web.Request) -> web.Response:
        if not self._admin_token:
            return error_response(403, "/admin is closed, because SETPOINT_ADMIN_TOKEN is not set")
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not compare_digest(given, f"Bearer {self._admin_token}".encode()):
            return error_response(
                401, "/admin needs the header `Authorization: Bearer $SETPOINT_ADMIN_TOKEN`"
            )
        if not (cursor := request.query.get("cursor", "0")).isdecimal() or len(cursor) > 18:
            return error_response(400, "cursor must be a whole number of at least 0")
        page = self.outcomes.page(int(cursor)) | {"ready_engines": len(self.fleet.ready)}
        return web.Response(body=to_json(page), content_type="application/json")


@web.middleware
async def _routing_errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        return error_response(error.status, f"{request.method} {request.path}: {error.reason}")
