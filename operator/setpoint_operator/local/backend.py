"""Runs a deployment as processes on this machine."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace

import aiohttp

from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import Canary, PoolConfig
from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.events import Event
from setpoint_operator.control.routes import joining_of, own_config, pool_of, with_keys
from setpoint_operator.control.workloads import NO_ROLLOUT, ExtraEngine, Rollout, Workloads
from setpoint_operator.local.child import Child
from setpoint_operator.local.engines import Downloads, Engines
from setpoint_operator.local.environment import Secrets
from setpoint_operator.local.gateway import CONFIG_FILE, TOKEN_FILE, GatewayProcess, LocalGateway, local_keys
from setpoint_operator.local.store import Saved, Store
from setpoint_operator.spec import Spec
from setpoint_operator.spec.tenancy import TenantKeys
from setpoint_operator.status import Incident, Status
from setpoint_tuner.files import write_atomically


class LocalBackend:
    def __init__(
        self,
        store: Store,
        saved: Saved,
        session: aiohttp.ClientSession,
        host: str,
        port: int | None,
        say: Callable[[str], None],
    ) -> None:
        self.saved = saved
        self.secrets: Secrets = {}
        self.port = port  # for a gateway of its own; None for any that is free
        self.shared: LocalGateway | None = None  # the one in its file
        self._store = store
        self._session = session
        self._host = host
        self._say = say
        self._folder = store.folder / saved.name
        self._token = secrets.token_urlsafe(32)
        self._has_written_token = False
        self._gateway: GatewayProcess | None = None
        self._joined: LocalGateway | None = None
        self._draining: list[Child] = []
        self._downloads = Downloads(self._folder)
        self._engines, self._canaries, self._checks, self._extras = (
            Engines(role, self._folder, self._token, self._downloads, self._draining)
            for role in ("engine", "canary", "check", "probe")
        )
        self._keys = TenantKeys({}, {})
        self._candidate_problem: str | None = None
        self._extra: ExtraEngine | None = None
        self._extra_problem: str | None = None

    @property
    def _of_every_role(self) -> list[Child]:
        return [
            child
            for each in (self._engines, self._canaries, self._checks, self._extras)
            for child in each.children
        ]

    @property
    def children(self) -> list[Child]:
        gateways = [self._gateway.child] if self._gateway else []
        return [*gateways, *self._of_every_role, *self._draining, *self._downloads.children]

    async def ensure(self, spec: Spec, knobs: Knobs | None, rollout: Rollout = NO_ROLLOUT) -> None:
        self._keys = local_keys(spec.tenants, spec.gateway, self.secrets, self._folder)
        if not self._has_written_token:
            write_atomically(self._folder / TOKEN_FILE, self._token, is_private=True)
            self._has_written_token = True
        canary = rollout.canary
        self._downloads.keep_only(
            [spec, rollout.check, *(each.spec for each in (canary, self._extra) if each)]
        )
        try:
            self._engines.ensure(spec, knobs, rollout.commit, self.secrets)
            self._ensure_candidate(rollout)
        finally:  # whatever is wrong with a new engine, a revoked key must stop working
            await self._ensure_gateway(spec, rollout)
        for child in [child for child in self._draining if child.has_drained]:
            child.close()
            self._draining.remove(child)

    async def ensure_keys(self, spec: Spec) -> None:
        self._keys = local_keys(spec.tenants, spec.gateway, self.secrets, self._folder)
        if self._gateway and self._gateway.config:
            await self._gateway.tell(with_keys(self._gateway.config, spec.tenants, self._keys))

    async def ensure_extra(self, extra: ExtraEngine | None) -> None:
        self._extra, self._extra_problem = extra, None
        try:
            if extra:
                self._extras.ensure(extra.spec.with_replicas(1), extra.knobs, extra.commit, self.secrets)
            else:
                self._extras.ensure(None, None, None, self.secrets)
        except StalledError as error:
            self._extra_problem = str(error)

    def leave(self) -> None:
        if joined := self._joined:
            self._joined = None
            joined.publish(self.saved.name, None)

    async def workloads(self) -> Workloads:
        probes = [engine.probe(self._session) for engine in self._of_every_role if engine.url]
        await asyncio.gather(*probes, *([self._gateway.probe()] if self._gateway else []))
        gateway, joining = self._gateway, None
        if joined := self._joined:
            gateway = joined.process
            joining = joining_of(joined.pools[self.saved.name], joined.name, joined.claims)
        return Workloads(
            url=gateway.child.url if gateway else "",
            admin_token=self._token,
            engines=self._engines.members,
            gateways=[gateway.child.as_member()] if gateway else [],
            problem=self._engines.problem,
            locked_out=self._keys.locked_out,
            checks=self._checks.members,
            canaries=self._canaries.members,
            candidate_problem=self._candidate_problem or self._checks.problem or self._canaries.problem,
            extras=self._extras.members,
            extra_problem=self._extra_problem or self._extras.problem,
            shares_hardware=True,
            joining=joining,
            incidents=list(self._incidents(gateway)),
            keys=self._gateway.keys if self._gateway else None,
        )

    def _incidents(self, gateway: GatewayProcess | None) -> Iterator[Incident]:
        for child in (
            *self._engines.children,
            *self._canaries.children,
            *([gateway.child] if gateway else []),
        ):
            if child.last_exit:
                is_gateway, (time, cause) = gateway and child is gateway.child, child.last_exit
                yield Incident(
                    time=time,
                    member=child.name,
                    reason="GatewayRestarted" if is_gateway else "EngineRestarted",
                    cause=cause,
                )

    async def save(self, status: Status) -> None:
        saved = replace(self.saved, status=status)
        await asyncio.to_thread(self._store.save, saved)
        self.saved = saved

    async def record(self, event: Event) -> None:
        if event.line:
            self._say(event.line)

    def _ensure_candidate(self, rollout: Rollout) -> None:
        """What stops it from starting is its own problem, and stalls nothing else."""
        self._candidate_problem, canary = None, rollout.canary
        try:
            self._checks.ensure(rollout.check and rollout.check.with_replicas(1), None, None, self.secrets)
            if canary:
                self._canaries.ensure(canary.spec, canary.knobs, canary.commit, self.secrets)
        except StalledError as error:
            self._candidate_problem = str(error)
        if not canary:
            self._canaries.ensure(None, None, None, self.secrets)

    async def _ensure_gateway(self, spec: Spec, rollout: Rollout) -> None:
        pool, shared = self._pool(spec, rollout), self.shared if spec.gateway.ref else None
        if self._gateway and (shared or self._gateway.port != self.port):
            self._gateway.child.drain()
            self._draining.append(self._gateway.child)
            self._gateway = None
        if self._joined is not shared:
            self.leave()
        if shared:
            (self._folder / CONFIG_FILE).unlink(missing_ok=True)
            self._joined = shared
            shared.publish(self.saved.name, pool)
        else:
            self._gateway = self._gateway or GatewayProcess(
                self._folder, self._session, self._host, self.port, self._token
            )
            await self._gateway.ensure(own_config(pool, spec, self._keys, 1), spec.gateway, self.secrets)

    def _pool(self, spec: Spec, rollout: Rollout) -> PoolConfig:
        stable, canaries = (
            [child.url for child in each.children] for each in (self._engines, self._canaries)
        )
        canary = Canary(engines=canaries, percent=rollout.canary.percent) if rollout.canary else None
        return pool_of(self.saved.name, spec, self._token).model_copy(
            update={"engines": stable, "canary": canary}
        )
