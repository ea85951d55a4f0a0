"""A pool is one deployment's engines, with a queue of their own. An LLMGateway has many, and others one."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import cached_property

import aiohttp

from setpoint_gateway.config import GatewayConfig, PoolConfig
from setpoint_gateway.engines.discovery import EnginePod, among
from setpoint_gateway.engines.fleet import Fleet, ProbeTiming
from setpoint_gateway.engines.link import Link
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.outcomes import OutcomeLog
from setpoint_gateway.queueing.dispatcher import Dispatcher
from setpoint_gateway.tenancy.tenants import Tenant

# Pools share the memory for what is remembered, so that fifty take little more than a few.
_OUTCOMES_IN_ALL, _FEWEST_OUTCOMES, _MOST_OUTCOMES = 1 << 15, 1 << 10, 1 << 13
_PREFIX_BLOCKS_IN_ALL = 1 << 19
_RETIRING_SECONDS = 0.5


class Pool:
    def __init__(self, config: PoolConfig, link: Link, fleet: Fleet) -> None:
        self.config = config
        self.link = link
        self.fleet = fleet
        self.dispatcher = Dispatcher(fleet)
        self.outcomes = OutcomeLog()

    @property
    def takes_requests(self) -> bool:
        return bool(self.fleet.ready or self.config.waking)

    def configure(self, config: PoolConfig, *, tenants: int, pools: int) -> None:
        self.config, self.link.admin_token = config, config.admin_token
        self.dispatcher.shedder.configure(config)
        self.fleet.closes_engines, self.fleet.is_contended = tenants > 0, tenants > 1
        self.fleet.pools = pools
        self.fleet.has_adapters = bool(config.adapters)
        self.fleet.most_prefix_blocks = _PREFIX_BLOCKS_IN_ALL // pools if pools > 1 else None
        self.outcomes.resize(min(max(_OUTCOMES_IN_ALL // pools, _FEWEST_OUTCOMES), _MOST_OUTCOMES))

    async def retire(self) -> None:
        """What it has taken is still served, queued requests included."""
        self.dispatcher.shedder.waking = None
        while self.outcomes.num_open:  # noqa: ASYNC110
            await asyncio.sleep(_RETIRING_SECONDS)
        self.fleet.replace(())


class Pools:
    def __init__(
        self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup, timing: ProbeTiming, admin_token: str
    ) -> None:
        self.only: Pool | None = None  # in a deployment's own gateway, whose engines judge the model's name
        self._session = session
        self._tasks = tasks
        self._timing = timing
        self._admin_token = admin_token
        self._by_name: dict[str, Pool] = {}
        self._by_model: dict[str, Pool] = {}
        self._pods: Sequence[EnginePod] | None = None

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._by_name.values())

    @cached_property
    def most_body_bytes(self) -> int:
        return max((pool.fleet.most_body_bytes for pool in self), default=Fleet.MOST_BODY_BYTES)

    @property
    def prices(self) -> dict[str, float]:
        """Of each one's engines, for a second."""
        priced = ((pool, pool.config.price_per_hour) for pool in self)
        return {pool.config.name: price * pool.fleet.size / 3600 for pool, price in priced if price}

    def configure(self, config: GatewayConfig) -> None:
        wanted = [config.own_pool(self._admin_token)] if config.pools is None else config.pools
        before, self._by_name = self._by_name, {}
        for each in wanted:
            pool = before.pop(each.name) if each.name in before else self._new_pool(each)
            self._by_name[each.name] = pool
            pool.configure(each, tenants=len(config.tenants), pools=len(wanted))
            if not config.pods:
                pool.fleet.replace(each.engines, each.canary)
        for pool in before.values():
            self._tasks.create_task(pool.retire())
        self._forget_limit()
        self._by_model = {name: pool for pool in self for name in pool.config.names}
        self.only = next(iter(self)) if config.pools is None else None
        if config.pods and self._pods is not None:
            self.follow(self._pods)

    def follow(self, pods: Sequence[EnginePod]) -> None:
        self._pods = pods
        for pool in self:
            pool.fleet.replace(*among(pods, pool.config.labels))

    def visible_to(self, tenant: Tenant) -> dict[str, Pool]:
        return {name: pool for name, pool in self._by_model.items() if self._may_use(tenant, name, pool)}

    def only_model_of(self, tenant: Tenant) -> str | None:
        """For a request that names none. A model goes before its adapters."""
        if self.only:
            return None
        visible = self.visible_to(tenant)
        names = [name for name, pool in visible.items() if name == pool.config.model] or list(visible)
        if len(names) != 1:
            raise RefusalError(400, "give one `model`, in a JSON body or as ?model=; /v1/models lists them")
        return names[0]

    def route(self, tenant: Tenant, model: str | None) -> Pool:
        """A model that the tenant may not use is answered as one that doesn't exist."""
        if self.only:
            return self.only
        model = model or self.only_model_of(tenant) or ""
        if not (pool := self._by_model.get(model)) or not self._may_use(tenant, model, pool):
            message = "that model is not served here; /v1/models lists those that are"
            raise RefusalError(404, message, code="model_not_found")
        return pool

    def _may_use(self, tenant: Tenant, model: str, pool: Pool) -> bool:
        if tenant.models is None or model in tenant.models:
            return True
        deployment = pool.config.name  # it stands for its model, unless it is another's name
        return model == pool.config.model and deployment in tenant.models and deployment not in self._by_model

    def _new_pool(self, config: PoolConfig) -> Pool:
        link = Link(self._session, config.admin_token)
        fleet = Fleet(link, self._tasks, self._timing)
        fleet.on_change = self._forget_limit
        return Pool(config, link, fleet)

    def _forget_limit(self) -> None:
        vars(self).pop("most_body_bytes", None)
