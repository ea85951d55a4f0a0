"""Runs a deployment as processes on this machine."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256

import aiohttp

from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import GatewayConfig
from setpoint_operator.local.child import Child
from setpoint_operator.local.store import Saved, Store, write_atomically
from setpoint_operator.spec import Spec
from setpoint_operator.status import Status
from setpoint_operator.workloads import (
    ADMIN_TOKEN_VARIABLE,
    KNOBS_VARIABLE,
    Workloads,
    engine_arguments,
    knobs_variable,
)
from setpoint_tuner.controller import describe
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
        self._store = store
        self._session = session
        self._say = say
        self._folder = store.folder / saved.name
        self._token = secrets.token_urlsafe(32)
        self._config_path = self._folder / "gateway.json"
        self._config: GatewayConfig | None = None
        self._gateway = Child(
            "gateway", "gateway", [f"--config={self._config_path}"], self._folder / "gateway.log", host, port
        )
        self._engines: dict[str, Child] = {}
        self._wanted: list[str] = []
        self._draining: list[Child] = []

    @property
    def children(self) -> list[Child]:
        return [self._gateway, *self._engines.values(), *self._draining]

    async def ensure(self, spec: Spec, knobs: Knobs) -> None:
        arguments = engine_arguments(spec)
        revision = sha256(repr(arguments).encode()).hexdigest()[:6]
        self._wanted = [f"engine-{revision}-{index}" for index in range(spec.replicas)]
        environment = {ADMIN_TOKEN_VARIABLE: self._token, KNOBS_VARIABLE: knobs_variable(knobs)}
        for name in self._wanted:
            if name not in self._engines:
                self._engines[name] = Child(
                    name, "serve", arguments, self._folder / f"{name}.log", "127.0.0.1", None
                )
            self._engines[name].keep_running(environment)
        self._retire_old_engines()

        config = GatewayConfig(engines=[engine.url for engine in self._engines.values()])
        if config != self._config:
            write_atomically(self._config_path, config.model_dump_json())
            self._config = config
        self._gateway.keep_running(environment)

    async def workloads(self) -> Workloads:
        await asyncio.gather(
            *(child.probe(self._session) for child in (self._gateway, *self._engines.values()))
        )
        engines = [
            engine.as_member(is_current=name in self._wanted) for name, engine in self._engines.items()
        ]
        return Workloads(self._gateway.url, self._token, engines, [self._gateway.as_member()])

    async def save(self, status: Status) -> None:
        saved = replace(self.saved, status=status)
        await asyncio.to_thread(self._store.save, saved)
        self.saved = saved

    async def announce(self, trial: FinishedTrial) -> None:
        self._say(describe(trial))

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
