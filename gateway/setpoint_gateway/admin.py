"""The routes under /admin. A deployment's token opens its own pool, and no other."""

import asyncio
import time
from dataclasses import asdict
from datetime import date
from hmac import compare_digest
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from setpoint_engine.core.wire import GATEWAY_HEADER, OutcomeRecord
from setpoint_gateway.accounting.bookkeeper import Bookkeeper
from setpoint_gateway.accounting.report import rows_of
from setpoint_gateway.accounting.store import StoreError
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.pool import Pool, Pools
from setpoint_gateway.tenancy.tenants import Tenants

_MOST_MATCHES = 8  # clients may give one id to many requests


class AdminRoutes:
    def __init__(self, pools: Pools, tenants: Tenants, bookkeeper: Bookkeeper, admin_token: str) -> None:
        self._pools, self._tenants, self._bookkeeper = pools, tenants, bookkeeper
        self._admin_token = admin_token
        self.routes = [
            web.get("/admin/health", self._health),
            web.put("/admin/keys", self._revoke_keys),
            web.get("/admin/outcomes", self._read_outcomes),
            web.get("/admin/requests", self._find_requests),
            web.get("/admin/engines", self._read_engines),
            web.get("/admin/ledger", self._read_ledger),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        self._opened_by(request)
        keeper = self._bookkeeper
        store = (
            {"problem": keeper.problem, "sharesQuotas": keeper.store.shares_quotas} if keeper.store else None
        )
        return _json(
            {
                "status": "ok",
                "keys": self._tenants.keys_version,
                "store": store,
                "cpuSeconds": time.process_time(),
            }
        )

    async def _read_ledger(self, request: web.Request) -> web.Response:
        self.check_own_token(request)
        try:
            since = date.fromisoformat(request.query.get("since", date.min.isoformat()))
        except ValueError:
            raise RefusalError(400, "since must be a date such as 2027-01-31") from None
        if not (store := self._bookkeeper.store):
            return _json({"rows": None})
        try:
            return _json({"rows": rows_of(await store.read(since))})
        except StoreError as error:
            return _json({"problem": f"its store can't be read: {error}"})

    async def _revoke_keys(self, request: web.Request) -> web.Response:
        """For when the config can't be written. The body has the digests to keep, and it can add none."""
        self.check_own_token(request)
        self._tenants.revoke_all_but(set((await request.read()).decode(errors="replace").split()))
        return await self._health(request)

    def check_own_token(self, request: web.Request) -> None:
        if not _has_token(request, self._admin_token):
            raise RefusalError(401, "this needs the header `Authorization: Bearer $SETPOINT_ADMIN_TOKEN`")

    async def _read_outcomes(self, request: web.Request) -> web.Response:
        theirs = (each for each in self._opened_by(request) if _has_token(request, each.config.admin_token))
        if not (pool := next(theirs, None)):
            raise RefusalError(400, "outcomes are kept by deployment; give that deployment's token")
        if not (cursor := request.query.get("cursor", "0")).isdecimal() or len(cursor) > 18:
            raise RefusalError(400, "cursor must be a whole number of at least 0")
        return _json(
            pool.outcomes.report(int(cursor), len(pool.fleet.ready), can_hold=bool(pool.config.waking))
        )

    async def _find_requests(self, request: web.Request) -> web.Response:
        """Recent ones with this id, ours or their client's, each with its engine's records of it."""
        wanted = request.query.get("id", "")
        found = [(pool, each) for pool in self._opened_by(request) for each in pool.outcomes.find(wanted)]
        newest = sorted(found, key=lambda match: match[1].arrival)[-_MOST_MATCHES:]
        return _json({"requests": await asyncio.gather(*(_account(*match) for match in newest))})

    async def _read_engines(self, request: web.Request) -> web.Response:
        """Their recent requests, by deployment, since a NetworkPolicy keeps others from asking them."""
        wanted, pools = request.query.get("deployment"), self._opened_by(request)
        reports = {
            pool.config.name: await asyncio.gather(
                *(pool.link.report_of(each.url) for each in pool.fleet.ready)
            )
            if len(pools) == 1 or pool.config.name == wanted
            else []
            for pool in pools
        }
        return _json({"deployments": reports})

    def _opened_by(self, request: web.Request) -> list[Pool]:
        if _has_token(request, self._admin_token):
            return list(self._pools)
        if pools := [pool for pool in self._pools if _has_token(request, pool.config.admin_token)]:
            return pools
        if not self._admin_token:
            raise RefusalError(403, "/admin is closed, because SETPOINT_ADMIN_TOKEN is not set")
        raise RefusalError(401, "/admin needs the header `Authorization: Bearer $SETPOINT_ADMIN_TOKEN`")


def _has_token(request: web.Request, token: str) -> bool:
    """Also in our own header, since the API server's proxy keeps Authorization for itself."""
    given = request.headers.get("Authorization") or f"Bearer {request.headers.get(GATEWAY_HEADER, '')}"
    return bool(token) and compare_digest(given.encode(errors="replace"), f"Bearer {token}".encode())


async def _account(pool: Pool, outcome: OutcomeRecord) -> dict[str, Any]:
    # An engine that has gone may have left its address to another pod, which must not get our token.
    engine = outcome.engine if pool.fleet.has_engine(outcome.engine) else None
    records = await pool.link.records_of(engine, outcome.id) if engine else []
    return {
        "deployment": pool.config.name,
        "now": (now := time.monotonic()),
        "time": time.time() - (now - outcome.arrival),
        "outcome": asdict(outcome),
        "records": records,
    }


def _json(content: object) -> web.Response:
    return web.Response(body=to_json(content), content_type="application/json")
