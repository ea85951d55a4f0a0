"""A gateway as a process on this machine: a deployment's own, or an LLMGateway."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import aiohttp

from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE, bearer
from setpoint_gateway.config import GatewayConfig, PoolConfig, StoreConfig
from setpoint_operator.control.events import Event
from setpoint_operator.control.routes import Claims, claims_of, keys_of, shared_config
from setpoint_operator.control.workloads import GatewayWorkloads
from setpoint_operator.local.child import Child
from setpoint_operator.local.environment import Secrets, variables_of
from setpoint_operator.runtimes.bundled import SETPOINT
from setpoint_operator.spec import SharedGatewaySpec
from setpoint_operator.spec.gateway import FrontSpec
from setpoint_operator.spec.names import API_VERSION, GATEWAY_KIND
from setpoint_operator.spec.tenancy import TenantKeys, TenantSpec, store_config, tenant_keys
from setpoint_operator.status import GatewayStatus
from setpoint_tuner.files import write_atomically

CONFIG_FILE, TOKEN_FILE, STATUS_FILE = "gateway.json", "admin-token", "status.json"
LEDGER_FILE = "usage.sqlite"
_TIMEOUT = aiohttp.ClientTimeout(total=2)


def gateway_folder(state_dir: Path, name: str) -> Path:
    """No deployment's name has a dot."""
    return state_dir / f"gateway.{name}"


def local_keys(tenants: Sequence[TenantSpec], front: FrontSpec, secrets: Secrets, folder: Path) -> TenantKeys:
    """A store whose Secret isn't in the file is a cluster's, so the ledger is kept here."""
    store = StoreConfig(path=(folder / LEDGER_FILE).absolute())
    if front.store and front.store.url_secret_ref.name in secrets:
        store = store_config(front.store, secrets, folder.name)
    return replace(tenant_keys(tenants, secrets), store=store)


class GatewayProcess:
    def __init__(
        self, folder: Path, session: aiohttp.ClientSession, host: str, port: int | None, token: str
    ) -> None:
        self.port = port
        self.config: GatewayConfig | None = None
        self.keys: str | None = None  # the version that it should have
        self._session = session
        self._is_file_behind = False
        self._path, self._token = folder / CONFIG_FILE, token
        self.child = Child(
            "gateway",
            lambda listening: [*SETPOINT, "gateway", *listening, f"--config={self._path}"],
            folder / "gateway.log",
            host,
            port,
        )

    async def ensure(self, config: GatewayConfig, spec: FrontSpec, secrets: Secrets) -> None:
        try:
            await self.tell(config)
        finally:
            if self.config:  # on a full disk, one that has died comes back with the last that was written
                variables: Mapping[str, str] = variables_of(spec.pod, secrets) if spec.pod else {}
                self.child.keep_running({**variables, ADMIN_TOKEN_VARIABLE: self._token})

    async def tell(self, config: GatewayConfig) -> None:
        """A revoked key stops working even if the file can't be written."""
        self.keys, was_behind, self._is_file_behind = keys_of(config), self._is_file_behind, True
        try:
            self.write(config)
            self._is_file_behind = False
        finally:
            if (was_behind or self._is_file_behind) and self.child.url:
                await self._keep_only(config.key_digests)

    async def _keep_only(self, digests: set[str]) -> None:
        url, headers = f"{self.child.url}/admin/keys", bearer(self._token)
        with suppress(aiohttp.ClientError, TimeoutError):  # the next pass tries again
            (
                await self._session.put(url, data=" ".join(digests), headers=headers, timeout=_TIMEOUT)
            ).release()

    def write(self, config: GatewayConfig) -> None:
        if config != self.config:
            write_atomically(self._path, config.model_dump_json(), is_private=True)
            self.config = config

    async def probe(self) -> None:
        """By a route that needs our token, since another `up` may have won the port."""
        if self.child.url:
            await self.child.probe(self._session, "/admin/health", self._token)


class LocalGateway:
    """An LLMGateway's back end. Each deployment that joins it keeps its own entry in `pools`."""

    def __init__(
        self, state_dir: Path, name: str, session: aiohttp.ClientSession, host: str, port: int
    ) -> None:
        self.name = name
        self.secrets: Secrets = {}
        self.pools: dict[str, PoolConfig] = {}
        self._folder = gateway_folder(state_dir, name)
        self._token = secrets.token_urlsafe(32)
        self._spec = SharedGatewaySpec()
        self.process = GatewayProcess(self._folder, session, host, port, self._token)

    @property
    def claims(self) -> Claims:
        return claims_of(list(self.pools.values()), self.process.config)

    async def ensure(self, spec: SharedGatewaySpec) -> GatewayWorkloads:
        if not self.process.config:
            write_atomically(self._folder / TOKEN_FILE, self._token, is_private=True)
        self._spec, claims, keys = (
            spec,
            self.claims,
            local_keys(spec.tenants, spec, self.secrets, self._folder),
        )
        await self.process.ensure(
            shared_config(list(self.pools.values()), claims, spec, keys, 1), spec, self.secrets
        )
        await self.process.probe()
        child = self.process.child
        return GatewayWorkloads(
            child.url, self._token, [child.as_member()], 1, claims, keys.locked_out, self.process.keys
        )

    def publish(self, name: str, pool: PoolConfig | None) -> None:
        """At once, since an engine may be about to stop. With None, that deployment leaves."""
        if self.pools.get(name) == pool:
            return
        if pool:
            self.pools[name] = pool
        else:
            del self.pools[name]
        if self.process.config:
            keys = local_keys(self._spec.tenants, self._spec, self.secrets, self._folder)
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

    async def record(self, event: Event) -> None:
        """It has only stalls, which the narrator tells of."""
