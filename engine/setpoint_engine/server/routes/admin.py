"""The routes that operators, probes, gateways and the tuner call."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json

from setpoint_engine.adapter_set import sources_in
from setpoint_engine.core.errors import RequestError
from setpoint_engine.core.lease import ClaimedError, Lease
from setpoint_engine.lending import LoanEndedError, terms_in
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.routes.auth import is_from_gateway
from setpoint_engine.server.routes.receiving import read_json


class AdminRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.router = APIRouter()
        self.router.get("/health")(self.health)
        self.router.get("/ready")(self.ready)
        self.router.get("/metrics")(self.metrics)
        self.router.get("/admin/knobs")(self.knobs)
        self.router.patch("/admin/knobs")(self.change_knobs)
        self.router.put("/admin/claim")(self.claim)
        self.router.put("/admin/probe")(self.lend)
        self.router.get("/admin/records")(self.records)
        self.router.get("/admin/usage")(self.usage)
        self.router.put("/admin/access")(self.set_access)
        self.router.get("/admin/model")(self.model)
        self.router.get("/admin/adapters")(self.adapters)
        self.router.put("/admin/adapters")(self.set_adapters)

    async def health(self) -> dict[str, str]:
        if problem := self._engine.problem:
            raise ApiError(503, problem)
        return {"status": "ok"}

    async def ready(self, request: Request) -> Response:
        self._engine.check_ready()
        if is_from_gateway(request.headers, self._engine.settings.admin_token):
            return _json(self._engine.load())
        return _json({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(self._engine.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    async def knobs(self) -> Response:
        return _json(self._engine.knobs.current.by_name())

    async def change_knobs(self, request: Request) -> Response:
        changes = await read_json(request)
        if not isinstance(changes, dict):
            raise RequestError('the body must be a JSON object of knobs, such as {"maxNumSeqs": 32}')
        with _conflicts():
            self._engine.knobs.in_force.check_holder(request.query_params)
        await self._engine.change_knobs(changes, Lease.asked_by(request.query_params))
        return await self.knobs()

    async def claim(self, request: Request) -> Response:
        with _conflicts():
            return _json(self._engine.claim(request.query_params))

    async def lend(self, request: Request) -> Response:
        with _conflicts():
            return _json(await self._engine.lender.lend(terms_in(await read_json(request))))

    async def records(self, request: Request) -> Response:
        return _json(self._engine.report(request.query_params))

    async def model(self) -> Response:
        return _json({"commit": self._engine.commit})

    async def adapters(self) -> Response:
        return _json(self._engine.adapters.report())

    async def set_adapters(self, request: Request) -> Response:
        self._engine.adapters.want(sources_in(await read_json(request)))
        return await self.adapters()

    async def usage(self, request: Request) -> Response:
        if not (usage := self._engine.usage_of(request.query_params.get("request", ""))):
            raise ApiError(404, "no recent request had that X-Request-Id", param="request")
        return _json((await usage)._asdict())

    async def set_access(self, request: Request) -> Response:
        match await read_json(request):
            case {"gatewayOnly": bool(gateway_only)}:
                self._engine.gateway_only = gateway_only
                return _json({"gatewayOnly": gateway_only})
        raise RequestError('the body must be {"gatewayOnly": true} or {"gatewayOnly": false}')


@contextmanager
def _conflicts() -> Iterator[None]:
    try:
        yield
    except (ClaimedError, LoanEndedError) as error:
        raise ApiError(409, str(error)) from None


def _json(content: object) -> Response:
    return Response(to_json(content), media_type="application/json")
