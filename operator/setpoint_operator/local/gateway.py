"""A gateway as a process on this machine: a deployment's own, or an LLMGateway."""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path

import aiohttp

from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE
from setpoint_gateway.config import GatewayConfig, PoolConfig
from setpoint_operator.local.child import Child
from setpoint_operator.local.environment import Secrets, variables_of
from setpoint_operator.routes import Claims, claims_of, shared_config
from setpoint_operator.runtimes.bundled import SETPOINT
from setpoint_operator.shared_gateway import GatewayWorkloads
from setpoint_operator.spec import API_VERSION, GATEWAY_KIND, SharedGatewaySpec
from setpoint_operator.spec.gateway import FrontSpec
from setpoint_operator.spec.tenancy import tenant_keys
from setpoint_operator.status import GatewayStatus
from setpoint_tuner.files import write_atomically

CONFIG_FILE, TOKEN_FILE, STATUS_FILE = "gateway.json", "admin-token", "status.json"


def gateway_folder(state_dir: Path, name: str) -> Path:
    """No deployment's name has a dot."""
    return state_dir / f"gateway.{name}"


class GatewayProcess:
    def __init__(self, folder: Path, host: str, port: int | None, token: str) -> None:
        self.port = port
        self.config: GatewayConfig | None = None
        self._path, self._token = folder / CONFIG_FILE, token
        self.child = Child(
            "gateway",
            lambda listening: [*SETPOINT, "gateway", *listening, f"--config={self._path}"],
            folder / "gateway.log",
            host,
            port,
        )

    def ensure(self, config: GatewayConfig, spec: FrontSpec, secrets: Secrets) -> None:
        try:
            self.write(config)
        finally:
            if self.config:  # on a full disk, one that has died comes back with the last that was written
                variables: Mapping[str, str] = variables_of(spec.pod, secrets) if spec.pod else {}
                self.child.keep_running({**variables, ADMIN_TOKEN_VARIABLE: self._token})

    def write(self, config: GatewayConfig) -> None:
        if config != self.config:
            write_atomically(self._path, config.model_dump_json(), is_private=True)
            self.config = config

    async def probe(self, session: aiohttp.ClientSession) -> None:
        """By a route that needs our token, since another `up` may have won the port."""
        if self.child.url:
            await self.child.probe(session, "/admin/health", self._token)


class LocalGateway:
    """An LLMGateway's back end. Each deployment that joins it keeps its own entry in `pools`."""

    def __init__(
        self, state_dir: Path, name: str, session: aiohttp.ClientSession, host: str, port: int
    ) -> None:
        self.name = name
        self.secrets: Secrets = {}
        self.pools: dict[str, PoolConfig] = {}
        self._folder, self._session = gateway_folder(state_dir, name), session
        self._token = secrets.token_urlsafe(32)
        self._spec = SharedGatewaySpec()
        self.process = GatewayProcess(self._folder, host, port, self._token)

    @property
    def claims(self) -> Claims:
        return claims_of(list(self.pools.values()), self.process.config)

    async def ensure(self, spec: SharedGatewaySpec) -> GatewayWorkloads:
        if not self.process.config:
            write_atomically(self._folder / TOKEN_FILE, self._token, is_private=True)
        self._spec, claims, keys = spec, self.claims, tenant_keys(spec.tenants, self.secrets)
        self.process.ensure(
            shared_config(list(self.pools.values()), claims, spec, keys, 1), spec, self.secrets
        )
        await self.process.probe(self._session)
        child = self.process.child
        return GatewayWorkloads(child.url, [child.as_member()], 1, claims, keys.locked_out)

    def publish(self, name: str, pool: PoolConfig | None) -> None:
        """At once, since an engine may be about to stop. With None, that deployment leaves."""
        if self.pools.get(name) == pool:
            return
        if pool:
            self.pools[name] = pool
        else:
            del self.pools[name]
        if self.process.config:
            keys = tenant_keys(self._spec.tenants, self.secrets)
            self.process.write(shared_config(list(self.pools.values()), self.claims, self._spec, keys, 1))

    async def save(self, status: GatewayStatus) -> None:
        resource = {
            "apiVersion": API_VERSION,
            "kind": GATEWAY_KIND,
            "metadata": {"name": self.name, "generation": status.observed_generation},
            "spec": self._spec.model_dump(mode="json", exclude_unset=True),
            "status": status.as_json(),
        }
        write_atomically(self._folder / STATUS_FILE, json.dumps(resource, indent=2))
