"""The gateway's routes."""

import asyncio
import time
from hmac import compare_digest

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json

from setpoint_gateway.client import MAX_BODY_BYTES, read_body
from setpoint_gateway.config import GatewayConfig, PriorityClass
from setpoint_gateway.demand import LOOK_UP, read_demand
from setpoint_gateway.dispatcher import Dispatcher
from setpoint_gateway.errors import RefusalError, error_response
from setpoint_gateway.fleet import Fleet
from setpoint_gateway.link import Link, Usage
from setpoint_gateway.metrics import Metrics
from setpoint_gateway.outcomes import Outcome, OutcomeLog
from setpoint_gateway.proxy import Exchange
from setpoint_gateway.tenants import Tenant, Tenants
from setpoint_gateway.ticket import Ticket


class Gateway:
    def __init__(self, fleet: Fleet, link: Link, tasks: asyncio.TaskGroup, admin_token: str) -> None:
        self.draining = False
        self.outcomes = OutcomeLog()
        self.fleet = fleet
        self.dispatcher = Dispatcher(fleet)
        self._tenants = Tenants()
        self._link = link
        self._tasks = tasks
        self._admin_token = admin_token
        self._metrics = Metrics(self._tenants, fleet, self.dispatcher, self.outcomes)

    def configure(self, config: GatewayConfig) -> None:
        self._tenants.configure(config, time.monotonic())
        self._metrics.add_tenants()
        self.dispatcher.shedder.configure(config)
        self.fleet.closes_engines = bool(config.tenants)
        if not config.pods:
            self.fleet.replace(config.engines)

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_refusals_as_json])
        # Named one by one: with a wildcard, a path such as /v1/../admin could reach an engine.
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_post("/v1/chat/completions", self._generate)
        app.router.add_get("/v1/models", self._look_up)
        app.router.add_get(r"/v1/models/{name:\w[\w.-]*(?:(?:/|%2[Ff])\w[\w.-]*)*}", self._look_up)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._render_metrics)
        app.router.add_get("/admin/outcomes", self._read_outcomes)
        return app

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        tenant = self._identify(request)
        is_batch = tenant.priority_class is PriorityClass.BATCH
        ticket = Ticket(Outcome(tenant=tenant.name or None, counted=not is_batch), tenant)
        exchange = Exchange(request, ticket, self.dispatcher, self._link)
        is_limited = False
        self.outcomes.open(ticket.outcome)
        try:
            with tenant.visit(ticket.outcome.arrival):  # first, so that a refusal costs us no body
                exchange.body = await read_body(request)
                ticket.reserve(read_demand(exchange.body, tenant.name), len(exchange.body))
                return await exchange.run()
        except RefusalError as refusal:
            if is_limited := refusal.status == 429:
                ticket.outcome.counted = False
            return exchange.ended(refusal.response())
        finally:
            ticket.outcome.end, ticket.outcome.ending = time.monotonic(), exchange.ending
            self._metrics.retries.inc(exchange.retries)
            if (
                exchange.ending == "abandoned"
                and not exchange.usage
                and ticket.tried
                and ticket.tried[-1].load
            ):
                self._tasks.create_task(self._settle_with_engine(ticket))
            else:
                self._settle(ticket, exchange.usage, is_limited=is_limited)

    async def _settle_with_engine(self, ticket: Ticket) -> None:
        """Only the engine knows how far it got with a request whose client hung up."""
        self._settle(ticket, await self._link.usage_of(ticket.tried[-1].url, ticket.outcome.id))

    def _settle(self, ticket: Ticket, usage: Usage | None, *, is_limited: bool = False) -> None:
        outcome, has_output = ticket.outcome, ticket.output_tokens > 0
        if usage:
            outcome.prompt_tokens, outcome.cached_tokens, outcome.output_tokens = usage
        elif outcome.ending == "ok" or outcome.first_token or (outcome.ending == "abandoned" and has_output):
            usage = Usage(ticket.prompt_tokens, 0, ticket.output_tokens)  # by our own count
        else:
            usage = Usage(0, 0, 0)
        ticket.charge(usage.prompt_tokens + usage.output_tokens)
        if outcome.end and outcome.ending == "ok":
            ticket.tenant.learn(ticket.demand, usage.prompt_tokens, usage.output_tokens)
            self.dispatcher.observe_answer(ticket, outcome.end)
        self.outcomes.close(outcome)
        self._metrics.observe(outcome, usage, is_limited=is_limited)

    async def _look_up(self, request: web.Request) -> web.StreamResponse:
        ticket = Ticket(Outcome(), self._identify(request), LOOK_UP)
        if self.fleet.ready or not (waking := self.dispatcher.shedder.waking):
            return await Exchange(request, ticket, self.dispatcher, self._link).run()
        # Clients poll this route, and would keep waking the engines.
        card = {"id": waking.model, "object": "model", "created": 0, "owned_by": "setpoint"}
        if (name := request.match_info.get("name")) is None:
            return web.json_response({"object": "list", "data": [card]})
        if name != waking.model:
            return error_response(
                404, f"that model is not served here; use {waking.model}", "model_not_found"
            )
        return web.json_response(card)

    def _identify(self, request: web.Request) -> Tenant:
        if tenant := self._tenants.identify(request.headers.get("Authorization", "")):
            return tenant
        self._metrics.unauthorized.inc()
        raise RefusalError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, _: web.Request) -> web.Response:
        if self.draining or not (self.fleet.ready or self.dispatcher.shedder.waking):
            return error_response(503, "it is shutting down" if self.draining else "no engine is ready")
        return web.json_response({"status": "ok"})

    async def _render_metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})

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
async def _refusals_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusalError as refusal:
        return refusal.response()
    except web.HTTPClientError as error:
        return error_response(error.status, f"{request.method} {request.path}: {error.reason}")
