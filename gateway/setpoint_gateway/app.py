"""The gateway's routes."""

import asyncio
import math
import re
import time
from contextlib import ExitStack
from functools import partial

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from setpoint_engine.core.wire import REQUEST_ID_HEADER, OutcomeRecord, Usage
from setpoint_gateway.accounting.bookkeeper import Bookkeeper
from setpoint_gateway.accounting.ledger import Ledger
from setpoint_gateway.admin import AdminRoutes
from setpoint_gateway.catalog import list_models
from setpoint_gateway.config import (
    AUDIO,
    GENERATING,
    POOLING,
    TOKENIZER_INFO,
    TOKENIZING,
    GatewayConfig,
    PriorityClass,
)
from setpoint_gateway.demand import LOOK_UP, Demand, naming_model, read_demand
from setpoint_gateway.engines.link import KEY_HEADERS
from setpoint_gateway.errors import RefusalError, error_response
from setpoint_gateway.forms import form_naming_model, model_in_form
from setpoint_gateway.outcomes import new_outcome
from setpoint_gateway.pool import Pool, Pools
from setpoint_gateway.relay import cors
from setpoint_gateway.relay.bodies import Bodies
from setpoint_gateway.relay.proxy import Exchange
from setpoint_gateway.telemetry.access_log import AccessLog
from setpoint_gateway.telemetry.metrics import Metrics
from setpoint_gateway.telemetry.spans import Spans
from setpoint_gateway.tenancy import budget
from setpoint_gateway.tenancy.tenants import Tenant, Tenants, Visit
from setpoint_gateway.ticket import Ticket

_QUIET_SECONDS = 1
_OUTCOME = web.RequestKey("outcome", OutcomeRecord)
_ORIGINS = web.RequestKey("origins", list)  # of its model, once that is known
_CLIENTS_ID = re.compile("[ -~]{1,128}")


class Gateway:
    def __init__(self, pools: Pools, tasks: asyncio.TaskGroup, log: AccessLog, admin_token: str) -> None:
        self.draining = False
        self.site: web.BaseSite | None = None
        self.pools = pools
        self.num_open = 0
        self._answered_at = -math.inf
        self._ledger, self._bodies = Ledger(), Bodies()
        self._tenants = Tenants(self._ledger.spending)
        self.bookkeeper = Bookkeeper(self._ledger, self._tenants, lambda: pools.prices)
        self._origins: set[str] = set()
        self._tasks = tasks
        self._admin = AdminRoutes(pools, self._tenants, self.bookkeeper, admin_token)
        self._log, self._spans = log, Spans()
        self._metrics = Metrics(self._tenants, pools, self.bookkeeper)

    def configure(self, config: GatewayConfig) -> None:
        self._tenants.configure(config, time.monotonic())
        self.pools.configure(config)
        self._metrics.configure()
        self.bookkeeper.configure(config.store)
        self._origins = {origin for pool in self.pools for origin in pool.config.allowed_origins}

    async def drain(self) -> None:
        """Takes no new connection, and closes each open one after its next answer."""
        self.draining = True
        if self.site:
            await self.site.stop()

    @property
    def is_quiet(self) -> bool:
        """A client that has just been answered may be sending its next request on that connection."""
        return not self.num_open and time.monotonic() - self._answered_at > _QUIET_SECONDS

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._answer_by_ourselves])
        app.on_response_prepare.append(self._add_headers)
        app.router.add_routes(web.post(path, self._infer) for path in (*GENERATING, *POOLING, *AUDIO))
        app.router.add_routes(web.post(path, self._tokenize) for path in TOKENIZING)
        app.router.add_get("/v1/models", self._look_up)
        app.router.add_get(r"/v1/models/{name:\w[\w.-]*(?:(?:/|%2[Ff])\w[\w.-]*)*}", self._look_up)
        app.router.add_get("/v1/models/{other:.+}", self._look_up)
        app.router.add_get(TOKENIZER_INFO, self._describe_tokenizer)
        app.router.add_get("/health", self._health)
        app.router.add_get("/", self._health)  # where GKE's load balancers look
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._guard_metrics)
        app.router.add_routes(self._admin.routes)
        return app

    def metrics_app(self) -> web.Application:
        """For a port of its own, which no Service exposes."""
        app = web.Application()
        app.router.add_get("/metrics", self._render_metrics)
        return app

    @web.middleware
    async def _answer_by_ourselves(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (preflight := cors.preflight_answer(request, self._origins)) is not None:
            return preflight
        try:
            return await handler(request)
        except RefusalError as refusal:
            return refusal.response()
        except web.HTTPClientError as error:
            return error_response(error.status, f"{request.method} {request.path}: {error.reason}")

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        outcome = request.get(_OUTCOME) or _new_outcome(request)
        response.headers["X-Request-Id"] = outcome.client_id or outcome.id
        response.headers.update(cors.headers_for(request, request.get(_ORIGINS, self._origins)))
        # A connection is closed only after an answer that said so, or its client's next request is lost.
        # In HTTP/1.0, closing is also the only way to end a stream.
        if self.draining or request.version < HttpVersion11:
            response.force_close()
            response.headers["Connection"] = "close"

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        ticket = self._new_ticket(request)
        tenant, outcome = ticket.tenant, ticket.outcome
        exchange, visit, holding = Exchange(request, ticket), ExitStack(), ExitStack()
        self._spans.begin(request, ticket)
        self.num_open += 1
        if pool := self.pools.only:
            pool.outcomes.open(outcome)
        try:
            entry = self._enter(ticket, visit)  # first: a refusal costs us no body
            body = exchange.body = await self._bodies.read(
                request, tenant, self.pools.most_body_bytes, holding
            )
            async with self._bodies.turn_to_parse(body):
                if request.path in AUDIO:
                    demand = Demand(model=model_in_form(body.content), is_model_guessed=True)
                else:
                    demand = read_demand(body.content, tenant.name, is_pooling=request.path in POOLING)
                pool = self._route(exchange, ticket, demand)
            pool.outcomes.open(outcome)
            guess = ticket.expect(demand, len(body.content))
            await self.bookkeeper.admit(entry, guess, partial(ticket.charge, guess))
            return await exchange.run(pool)
        except RefusalError as refusal:
            if refusal.status == 429:
                ticket.is_limited, outcome.counted = True, False
            return exchange.refused(refusal)
        finally:
            holding.close()
            outcome.end, outcome.ending = time.monotonic(), exchange.ending
            self._answered_at = outcome.end
            is_uncounted = exchange.ending in ("ok", "abandoned") and not exchange.usage
            if pool and is_uncounted and exchange.engine_keeps_usage:
                self._tasks.create_task(self._settle_with_engine(ticket, pool, visit))
            else:
                visit.close()
                self._settle(ticket, pool, exchange.usage)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        """It takes no batch slot, and is no part of the SLO."""
        ticket = self._new_ticket(request)
        exchange, visit, pool = Exchange(request, ticket), ExitStack(), self.pools.only
        ticket.demand = LOOK_UP
        try:
            entry, tenant = self._enter(ticket, visit), ticket.tenant
            body = exchange.body = await self._bodies.read(request, tenant, self.pools.most_body_bytes, visit)
            if not pool:
                async with self._bodies.turn_to_parse(body):
                    pool = self._route(exchange, ticket, read_demand(body.content, tenant.name))
            await self.bookkeeper.admit(entry, 0, lambda: None)
            return await exchange.run(pool)
        except RefusalError as refusal:
            return exchange.refused(refusal)
        finally:
            ticket.outcome.end, ticket.outcome.ending = time.monotonic(), exchange.ending
            self._log.write(ticket, None)
            if pool and exchange.ending == "abandoned" and exchange.engine_keeps_usage:
                self._tasks.create_task(self._usage_once_stopped(ticket, pool, visit))
            else:
                visit.close()

    async def _look_up(self, request: web.Request) -> web.StreamResponse:
        ticket, pool = self._new_ticket(request), self.pools.only
        ticket.demand = LOOK_UP
        odd_name = request.match_info.get("other")  # as a path, it could lead anywhere
        # A pool that sleeps isn't asked: clients poll this route, and would keep waking it.
        if pool and not odd_name and (pool.fleet.ready or not pool.config.waking):
            return await Exchange(request, ticket).run(pool)
        return await list_models(
            self.pools.visible_to(ticket.tenant), request.match_info.get("name", odd_name)
        )

    async def _describe_tokenizer(self, request: web.Request) -> web.StreamResponse:
        ticket = self._new_ticket(request)
        ticket.demand = LOOK_UP
        return await Exchange(request, ticket).run(
            self.pools.route(ticket.tenant, request.query.get("model"))
        )

    def _enter(self, ticket: Ticket, until: ExitStack) -> Visit:
        visit = until.enter_context(ticket.tenant.visit(ticket.outcome.arrival))
        until.callback(self.bookkeeper.note_end, visit)
        return visit

    def _new_ticket(self, request: web.Request) -> Ticket:
        tenant = self._tenants.identify(*(request.headers.get(name, "") for name in KEY_HEADERS))
        is_batch = tenant and tenant.priority_class is PriorityClass.BATCH
        outcome = request[_OUTCOME] = _new_outcome(request)
        outcome.tenant, outcome.counted = (tenant and tenant.name) or None, not is_batch
        if tenant:
            return Ticket(outcome, tenant, path=request.path)
        self._metrics.unauthorized.inc()
        outcome.end, outcome.ending, outcome.reason = outcome.arrival, "rejected", "invalid_api_key"
        if request.method == "POST":
            self._log.write(Ticket(outcome, Tenant(""), path=request.path, status=401), None)
        raise RefusalError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _route(self, exchange: Exchange, ticket: Ticket, demand: Demand) -> Pool:
        request, body = exchange.request, exchange.body
        model = demand.model or request.query.get("model") or self.pools.only_model_of(ticket.tenant)
        pool = self.pools.route(ticket.tenant, model)
        request[_ORIGINS] = pool.config.allowed_origins
        ticket.adapter = model if model in pool.config.adapters else None
        ticket.outcome.model = ticket.adapter or pool.config.model
        # So that the engine serves what was allowed, and not its base model or a name that we missed.
        if not self.pools.only and request.path in AUDIO:
            kind = request.headers.get("Content-Type", "")
            body.content = form_naming_model(body.content, kind, ticket.outcome.model)
        elif not self.pools.only and (demand.is_model_guessed or not demand.model):
            body.content = naming_model(body.content, ticket.outcome.model)
        if percent := pool.fleet.canary_percent:
            ticket.is_for_canary = pool.fleet.split.takes(demand.conversation, percent)
        return pool

    async def _usage_once_stopped(self, ticket: Ticket, pool: Pool, visit: ExitStack) -> Usage | None:
        """Until then the request counts against its tenant, or hanging up would be a way round its cap."""
        with visit:
            return await pool.link.usage_of(ticket.tried[-1], ticket.outcome.id) if ticket.tried else None

    async def _settle_with_engine(self, ticket: Ticket, pool: Pool, visit: ExitStack) -> None:
        self._settle(ticket, pool, await self._usage_once_stopped(ticket, pool, visit))

    def _settle(self, ticket: Ticket, pool: Pool | None, counted: Usage | None) -> None:
        usage, outcome = ticket.settle(counted), ticket.outcome
        if pool:
            if outcome.end and outcome.ending == "ok":
                pool.dispatcher.observe_answer(ticket, outcome.end)
            pool.outcomes.close(outcome)
            if any(usage):
                self._ledger.record(
                    budget.today(), ticket.tenant.name, outcome.model or "", pool.config.name, usage
                )
        self.num_open -= 1
        self._metrics.observe(ticket, pool, usage)
        self._spans.end(ticket, usage)
        self._log.write(ticket, usage)

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, _: web.Request) -> web.Response:
        if self.draining or not any(pool.takes_requests for pool in self.pools):
            return error_response(503, "it is shutting down" if self.draining else "no engine is ready")
        return web.json_response({"status": "ok"})

    async def _guard_metrics(self, request: web.Request) -> web.Response:
        """They name the tenants, and say what each has used."""
        if self._tenants.need_keys:
            self._admin.check_own_token(request)
        return await self._render_metrics(request)

    async def _render_metrics(self, _: web.Request) -> web.Response:
        body = await self._metrics.render()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


def _new_outcome(request: web.Request) -> OutcomeRecord:
    outcome = new_outcome()
    if _CLIENTS_ID.fullmatch(given := request.headers.get(REQUEST_ID_HEADER, "")):
        outcome.client_id = given
    return outcome
