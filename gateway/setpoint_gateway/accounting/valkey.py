"""The ledger and the quotas of several gateways, in Valkey or Redis. `update.lua` has the keys."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript

from setpoint_gateway.accounting.store import Account, Books, Receipt, StoreError, Update, Used
from setpoint_gateway.config import StoreConfig
from setpoint_gateway.tenancy.standing import Verdicts

WRITE_SECONDS, _CONNECT_SECONDS, _READ_SECONDS = 0.5, 2, 12  # requests wait only for a write
_SCRIPT = Path(__file__).with_name("update.lua").read_text()
_ROWS_IN_SECONDS = 20_000  # more time for the long update that follows an outage


class ValkeyStore:
    shares_quotas = True

    def __init__(self, config: StoreConfig) -> None:
        self._config, self._prefix = config, f"setpoint:1:{{{config.scope}}}:"
        self._is_connected = False

    async def write(self, update: Update) -> Receipt:
        message = vars(update) | {
            "usage": [
                [*account[:2], json.dumps(account[1:]), *used] for account, used in update.usage.items()
            ],
            "standings": list(map(vars, update.standings)),
        }
        if not self._is_connected:
            await self._connect()
        self._is_connected = False
        async with self._within(WRITE_SECONDS + len(update.usage) / _ROWS_IN_SECONDS):
            last, verdicts, totals = await self._script([self._prefix], [json.dumps(message)])
        self._is_connected = True
        return Receipt(
            last,
            [
                Verdicts(float(tokens), float(requests), [(limit, float(wait)) for limit, wait in refusals])
                for tokens, requests, refusals in verdicts
            ],
            {period: dict(zip(pairs[::2], map(int, pairs[1::2]), strict=True)) for period, pairs in totals}
            or None,
        )

    async def read(self, since: date) -> Books:
        counts: defaultdict[Account, dict[str, int]] = defaultdict(dict)
        costs: dict[tuple[str, str], float] = {}
        async with self._within(_READ_SECONDS):
            client: Any = self._client
            for day in sorted(
                each for each in await client.smembers(f"{self._prefix}days") if each >= str(since)
            ):
                for field, count in (await client.hgetall(f"{self._prefix}usage:{day}")).items():
                    kind, _, names = field.partition(" ")
                    counts[Account(day, *json.loads(names))][kind] = int(count)
                prices = await client.hgetall(f"{self._prefix}cost:{day}")
                costs |= {(day, name): float(cost) for name, cost in prices.items()}
        return Books({account: Used(**each) for account, each in counts.items()}, costs)

    async def close(self) -> None:
        if "_client" in vars(self):
            await self._client.aclose()

    async def _connect(self) -> None:
        """Afresh, since after a failover the old connection leads to a replica, which refuses writes."""
        async with self._within(_CONNECT_SECONDS):
            await self._client.connection_pool.disconnect(inuse_connections=False)
            await self._client.script_load(_SCRIPT)

    @cached_property
    def _client(self) -> Redis:
        if not (url := self._config.url):
            raise StoreError(self._config.problem)
        # A call that is repeated could let a request in twice. The next update makes up for one that fails.
        url, never = re.sub("^valkey", "redis", url), Retry(NoBackoff(), 0)
        client: Redis = Redis.from_url(url, decode_responses=True, retry=never, protocol=2)
        return client

    @cached_property
    def _script(self) -> AsyncScript:
        return self._client.register_script(_SCRIPT)

    @asynccontextmanager
    async def _within(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise StoreError(f"it didn't answer within {seconds:.2g} s") from None
        except (RedisError, OSError) as error:
            raise StoreError(str(error)[:300]) from None
        except (ValueError, TypeError):  # these would quote a part of the URL
            raise StoreError(
                "its URL can't be used; percent-encode the password, and check the options"
            ) from None
