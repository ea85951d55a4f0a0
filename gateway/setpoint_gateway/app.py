"""The gateway's routes."""

import asyncio
import time
from contextlib import ExitStack
from hmac import compare_digest

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json

from setpoint_engine.core.wire import Usage
from setpoint_gateway.client import read_body
from setpoint_gateway.config import GatewayConfig, PriorityClass
from setpoint_gateway.demand import LOOK_UP, read_demand
from setpoint_gateway.dispatcher import Dispatcher
from setpoint_gateway.errors import RefusalError, error_response
from setpoint_gateway.fleet import Fleet
from setpoint_gateway.link import KEY_HEADERS, Link
from setpoint_gateway.metrics import Metrics
from setpoint_gateway.outcomes import OutcomeLog, new_outcome
from setpoint_gateway.proxy import Exchange
from setpoint_gateway.tenants import Tenant, Tenants
from setpoint_gateway.ticket import Ticket

# Named one by one: with a wildcard, a path such as /v1/../admin could reach an engine.
_GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
_POOLING = (
    *("/v1/embeddings", "/pooling", "/classify", "/score", "/v1/score"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
)
_TOKENIZING = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")


class Gateway:
    def __init__(self, fleet: Fleet, link: Link, tasks: asyncio.TaskGroup, admin_token: str) -> None:
        self.draining = False
        self.site: web.BaseSite | None = None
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
        self.fleet.is_contended = len(config.tenants) > 1
        if not config.pods:
            self.fleet.replace(config.engines)

    async def drain(self) -> None:
        """Takes no new connection, and closes each open one after its next answer."""
        self.draining = True
        if self.site:
            await self.site.stop()

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._closing, _refusals_as_json])
        app.router.add_routes(web.post(path, self._infer) for path in (*_GENERATING, *_POOLING))
        app.router.add_routes(web.post(path, self._tokenize) for path in _TOKENIZING)
        app.router.add_get("/v1/models", self._look_up)
        app.router.add_get(r"/v1/models/{name:\w[\w.-]*(?:(?:/|%2[Ff])\w[\w.-]*)*}", self._look_up)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._render_metrics)
        app.router.add_get("/admin/health", self._admin_health)
        app.router.add_get("/admin/outcomes", self._read_outcomes)
        return app

    @web.middleware
    async def _closing(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Or a client that keeps its connection would keep a draining gateway busy until it is killed."""
        response = await handler(request)
        if self.draining:
            response.force_close()
        return response

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        tenant = self._identify(request)
        is_batch = tenant.priority_class is PriorityClass.BATCH
        ticket = Ticket(new_outcome(tenant.name or None, counted=not is_batch), tenant)
        exchange = Exchange(request, ticket, self.dispatcher, self._link)
        is_limited, visit = False, ExitStack()
        self.outcomes.open(ticket.outcome)
        try:
            visit.enter_context(tenant.visit(ticket.outcome.arrival))  # first: a refusal costs us no body
            exchange.body = await read_body(request, self.fleet.most_body_bytes)
            demand = read_demand(exchange.body, tenant.name, is_pooling=request.path in _POOLING)
            ticket.reserve(demand, len(exchange.body))
            return await exchange.run()
        except RefusalError as refusal:
            if is_limited := refusal.status == 429:
                ticket.outcome.counted = False
            return exchange.ended(refusal.response())
        finally:
            ticket.outcome.end, ticket.outcome.ending = time.monotonic(), exchange.ending
            self._metrics.retries.inc(exchange.retries)
            is_uncounted = exchange.ending in ("ok", "abandoned") and not exchange.usage
            if is_uncounted and ticket.tried and ticket.tried[-1].load:
                self._tasks.create_task(self._settle_with_engine(ticket, visit))
            else:
                visit.close()
                self._settle(ticket, exchange.usage, is_limited=is_limited)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        """It takes no place in a batch, and is no part of the SLO."""
        ticket = Ticket(new_outcome(), self._identify(request), LOOK_UP)
        exchange, visit = Exchange(request, ticket, self.dispatcher, self._link), ExitStack()
        visit.enter_context(ticket.tenant.visit(ticket.outcome.arrival))
        try:
            exchange.body = await read_body(request, self.fleet.most_body_bytes)
            return await exchange.run()
        finally:
            if exchange.ending == "abandoned" and ticket.tried and ticket.tried[-1].load:
                self._tasks.create_task(self._usage_once_stopped(ticket, visit))
            else:
                visit.close()

    async def _usage_once_stopped(self, ticket: Ticket, visit: ExitStack) -> Usage | None:
        """Until then the request counts against its tenant, or hanging up would be a way round its cap."""
        with visit:
            return await self._link.usage_of(ticket.tried[-1].url, ticket.outcome.id)

    async def _settle_with_engine(self, ticket: Ticket, visit: ExitStack) -> None:
        self._settle(ticket, await self._usage_once_stopped(ticket, visit))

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
        ticket = Ticket(new_outcome(), self._identify(request), LOOK_UP)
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
        if tenant := self._tenants.identify(*(request.headers.get(name, "") for name in KEY_HEADERS)):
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

    def _check_admin(self, request: web.Request) -> None:
        if not self._admin_token:
            raise RefusalError(403, "/admin is closed, because SETPOINT_ADMIN_TOKEN is not set")
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not compare_digest(given, f"Bearer {self._admin_token}".encode()):
            raise RefusalError(401, "/admin needs the header `Authorization: Bearer $SETPOINT_ADMIN_TOKEN`")

    async def _admin_health(self, request: web.Request) -> web.Response:
        self._check_admin(request)
        return await self._health(request)

    async def _read_outcomes(self, request: web.Request) -> web.Response:
        self._check_admin(request)
        if not (cursor := request.query.get("cursor", "0")).isdecimal() or len(cursor) > 18:
            return error_response(400, "cursor must be a whole number of at least 0")
        report = self.outcomes.report(int(cursor), len(self.fleet.ready))
        return web.Response(body=to_json(report), content_type="application/json")


@web.middleware
async def _refusals_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusalError as refusal:
        return refusal.response()
    except web.HTTPClientError as error:
        return error_response(error.status, f"{request.method} {request.path}: {error.reason}")
