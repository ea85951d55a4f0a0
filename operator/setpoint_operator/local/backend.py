"""Runs a deployment as processes on this machine."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256

import aiohttp

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE
from setpoint_gateway.config import GatewayConfig
from setpoint_operator.backend import StalledError
from setpoint_operator.local.child import Child
from setpoint_operator.local.engines import engine_process, with_runtime
from setpoint_operator.local.environment import Secrets, engine_environment, fetch_environment
from setpoint_operator.local.store import Saved, Store
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.runtimes.bundled import SETPOINT
from setpoint_operator.spec import Spec
from setpoint_operator.spec.source import claim_of, download_name, is_in_s3
from setpoint_operator.spec.tenancy import TenantKeys, tenant_keys
from setpoint_operator.status import Status
from setpoint_operator.workloads import (
    Workloads,
    gateway_settings,
    live_variables,
)
from setpoint_tuner.controller import describe
from setpoint_tuner.files import write_atomically
from setpoint_tuner.state import FinishedTrial


class LocalBackend:
    def __init__(
        self,
        store: Store,
        saved: Saved,
        session: aiohttp.ClientSession,
        host: str,
        port: int,
        say: Callable[[str], None],
    ) -> None:
        self.saved = saved
        self.secrets: Secrets = {}
        self._store = store
        self._session = session
        self._say = say
        self._folder = store.folder / saved.name
        self._token = secrets.token_urlsafe(32)
        self._config_path = self._folder / "gateway.json"
        self._config: GatewayConfig | None = None
        self._gateway = Child(
            "gateway",
            lambda listening: [*SETPOINT, "gateway", *listening, f"--config={self._config_path}"],
            self._folder / "gateway.log",
            host,
            port,
        )
        self._engines: dict[str, Child] = {}
        self._wanted: list[str] = []
        self._draining: list[Child] = []
        self._download: Child | None = None
        self._keys = TenantKeys({}, {})

    @property
    def children(self) -> list[Child]:
        return [self._gateway, *self._engines.values(), *self._draining, *filter(None, [self._download])]

    async def ensure(self, spec: Spec, knobs: Knobs | None) -> None:
        self._keys = tenant_keys(spec.tenants, self.secrets)
        if not self._config:
            write_atomically(self._folder / "admin-token", self._token, is_private=True)
        try:
            self._ensure_engines(spec, knobs)
        finally:  # whatever is wrong with a new engine, a revoked key must stop working
            self._ensure_gateway(spec)

    async def workloads(self) -> Workloads:
        probes = [engine.probe(self._session) for engine in self._engines.values() if engine.url]
        if self._gateway.url:  # by a route that needs our token, since another `up` may have won the port
            probes.append(self._gateway.probe(self._session, "/admin/health", self._token))
        await asyncio.gather(*probes)
        engines = [
            engine.as_member(is_current=name in self._wanted) for name, engine in self._engines.items()
        ]
        return Workloads(
            url=self._gateway.url,
            admin_token=self._token,
            engines=engines,
            gateways=[self._gateway.as_member()],
            problem=self._download.problem if self._download and not self._download.has_succeeded else None,
            locked_out=self._keys.locked_out,
        )

    async def save(self, status: Status) -> None:
        saved = replace(self.saved, status=status)
        await asyncio.to_thread(self._store.save, saved)
        self.saved = saved

    async def announce(self, trial: FinishedTrial) -> None:
        self._say(describe(trial))

    async def warn(self, reason: str, message: str) -> None:
        self._say(f"Warning: {message}")

    def _ensure_gateway(self, spec: Spec) -> None:
        engines = [engine.url for engine in self._engines.values()]
        config = gateway_settings(spec, self._keys, gateways=1).model_copy(update={"engines": engines})
        try:
            if config != self._config:
                write_atomically(self._config_path, config.model_dump_json(), is_private=True)
                self._config = config
        finally:
            if self._config:  # on a full disk, one that has died comes back with the last that was written
                self._gateway.keep_running({ADMIN_TOKEN_VARIABLE: self._token})

    def _ensure_engines(self, spec: Spec, knobs: Knobs | None) -> None:
        if claim_of(spec.model):
            raise StalledError("InvalidSpec", "a pvc:// model needs a cluster; here, give its folder")
        variables = with_runtime(spec, engine_environment(spec, self.secrets), self._folder)
        folder = str(self._folder / download_name(spec.model, spec.source)) if is_in_s3(spec.model) else None
        arguments = runtime_of(spec).arguments(spec, folder, ())
        # As on a cluster, a new reference restarts engines, and a new value behind it doesn't.
        references = spec.pod.env, spec.source.token_secret_ref
        revision = sha256(repr((arguments, references)).encode()).hexdigest()[:6]
        self._wanted = [f"engine-{revision}-{index}" for index in range(spec.replicas)]
        if not self._has_model(spec, folder):
            return
        environment = variables | live_variables(spec, knobs) | {ADMIN_TOKEN_VARIABLE: self._token}
        for name in self._wanted:
            if name not in self._engines:
                self._engines[name] = engine_process(name, spec, folder, self._folder / f"{name}.log")
            self._engines[name].keep_running(environment)
        self._retire_old_engines()

    def _has_model(self, spec: Spec, folder: str | None) -> bool:
        """Downloads it first, as an init container would."""
        if self._download and self._download.name != folder:
            self._download.close()
            self._download = None
        if folder is None:
            return True
        self._download = self._download or Child(
            folder,
            lambda _: [*SETPOINT, "fetch", "--", spec.model, folder],
            self._folder / "fetch.log",
            None,
            None,
        )
        self._download.keep_running(fetch_environment(spec, self.secrets))
        return self._download.has_succeeded

    def _retire_old_engines(self) -> None:
        """An old engine serves until its replacements are ready, so a broken edit takes nothing down."""
        replaced = all(self._engines[name].ready for name in self._wanted)
        for name in self._engines.keys() - set(self._wanted):
            if replaced or not self._engines[name].ready:
                self._draining.append(self._engines.pop(name))
                self._draining[-1].drain()
        for engine in [engine for engine in self._draining if not engine.is_alive]:
            engine.close()
            self._draining.remove(engine)
