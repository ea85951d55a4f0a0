"""Quotas, budgets and usage through a real Valkey, and through SQLite. Several are others' known failures."""

import asyncio
import signal
import sqlite3
from contextlib import AsyncExitStack, closing
from datetime import date

import aiohttp
import pytest

from setpoint_gateway.accounting import bookkeeper
from setpoint_gateway.accounting.store import StoreError
from setpoint_gateway.config import StoreConfig
from setpoint_gateway.tenancy import budget
from setpoint_gateway.tenancy.budget import Period
from testkit.engines.gateways import ADMIN, gateway_for, key_of, tenant
from testkit.engines.mock import MODEL, mock_engine
from testkit.engines.valkey import PASSWORD, address_of, valkey
from testkit.processes import eventually

needs_valkey = pytest.mark.cluster  # it is installed with the control plane
BODY = b'{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": %4d}'
PROMPT = len(BODY % 1) // 4


class Rig(AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.gateways, self.server = folder, [], None

    async def start(self, store, count=1, step=0.0, price=None, **limits):
        self.client = await self.enter_async_context(aiohttp.ClientSession())
        url = await self.enter_async_context(mock_engine(step))
        if store == "valkey":
            self.server = self.server or self.enter_context(valkey(self.folder))
        config = (
            StoreConfig(url=self.server.url)
            if self.server
            else StoreConfig(path=self.folder / "usage.sqlite")
        )
        settings = {"tenants": [tenant("a", **limits)], "model": MODEL, "price_per_hour": price}
        for _ in range(count):
            (folder := self.folder / str(len(self.gateways))).mkdir()
            started = gateway_for(folder, [url], replicas=count, store=config, **settings)
            self.gateways.append(await self.enter_async_context(started))

    async def ask(self, index=-1, tokens=10):
        url = f"{self.gateways[index].url}/v1/chat/completions"
        async with self.client.post(url, data=BODY % tokens, headers=key_of("a")) as reply:
            reply.text_ = await reply.text()
            return reply

    async def statuses(self, indexes, tokens=10):
        return [(await self.ask(index, tokens)).status for index in indexes]

    async def admin(self, path):
        async with self.client.get(f"{self.gateways[-1].url}/admin/{path}", headers=ADMIN) as reply:
            return await reply.json()

    async def rows(self):
        await self.until(lambda keeper: not keeper.unwritten and not keeper.problem)
        return (await self.admin("ledger"))["rows"]

    async def until(self, holds):
        await eventually(lambda: all(holds(each.bookkeeper) for each in self.gateways), "the gateways' books")


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(bookkeeper, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(bookkeeper, "FLUSH_SECONDS", 0.05)
    monkeypatch.setattr(budget, "today", lambda: date(2027, 1, 30))
    monkeypatch.setattr("setpoint_gateway.accounting.valkey.WRITE_SECONDS", 2)
    return Rig(tmp_path)


either_store = pytest.mark.parametrize("store", ["sqlite", pytest.param("valkey", marks=needs_valkey)])


@needs_valkey
@pytest.mark.parametrize("route", [[0] * 9, [0, 1, 2] * 3])
async def test_a_limit_is_neither_multiplied_nor_divided_by_the_gateways(rig, route):
    async with rig:
        await rig.start("valkey", 3, requests_per_minute=6)
        assert await rig.statuses(route) == [200] * 6 + [429] * 3
        refused = await rig.ask(1)
        assert refused.headers["x-ratelimit-limit-requests"] == "6" and "6 requests a minute" in refused.text_


@needs_valkey
async def test_a_client_that_moves_between_gateways_gets_no_false_429_and_no_second_request(rig):
    async with rig:
        await rig.start("valkey", 3, step=0.005, max_concurrent_requests=1)
        assert await rig.statuses([0, 1, 2] * 10, tokens=1) == [200] * 30
        together = await asyncio.gather(*(rig.ask(index, 300) for index in range(3)))
        assert sorted(each.status for each in together) == [200, 429, 429]


@needs_valkey
async def test_tokens_are_charged_at_the_engines_count_on_every_gateway(rig):
    async with rig:
        await rig.start("valkey", 2, tokens_per_minute=600)
        assert await rig.statuses([0], 900) == [200]  # far past its guess
        await rig.rows()
        refused = await rig.ask(1)
        assert refused.status == 429 and int(refused.headers["Retry-After"]) > 20


@either_store
async def test_concurrent_requests_cannot_all_spend_the_same_budget(rig, store):
    async with rig:
        await rig.start(store, count := 3 if store == "valkey" else 1, step=0.002, tokens_per_day=1000)
        answers = await asyncio.gather(*(rig.ask(index % count, 100) for index in range(40)))
        (row,) = await rig.rows()
        assert row["requests"] == sum(each.status == 200 for each in answers)
        assert row["requests"] == 10  # each sets aside its 100 tokens and a short prompt


@either_store
async def test_a_budget_survives_a_restart_says_when_it_resets_and_resets_everywhere(rig, store, monkeypatch):
    async with rig:
        await rig.start(store, tokens_per_day=100, tokens_per_month=200)
        assert await rig.statuses([0, 0], 100) == [200, 429]
        await rig.rows()
        await rig.start(store, tokens_per_day=100, tokens_per_month=200)
        refused = await rig.ask()
        assert (
            refused.status == 429
            and "100 tokens a day, which resets at 2027-01-31T00:00:00Z" in refused.text_
        )

        monkeypatch.setattr(budget, "today", lambda: date(2027, 1, 31))
        assert await rig.statuses([1], 100) == [200]
        await eventually(lambda: rig.gateways[0]._ledger.spending["a"].within("2027-01", 1) > 200, "the news")
        assert "a month, which resets at 2027-02-01T00:00:00Z" in (await rig.ask(0)).text_
        monkeypatch.setattr(budget, "today", lambda: date(2027, 2, 1))
        assert await rig.statuses([0, 1]) == [200, 200]
        assert [row["day"] for row in await rig.rows()] == ["2027-01-30", "2027-01-31", "2027-02-01"]


@needs_valkey
@pytest.mark.parametrize("fault", ["stopped", "frozen", "restored from a stale copy"])
async def test_with_the_store_down_each_gateway_serves_its_part_and_usage_is_written_once(rig, fault, caplog):
    async with rig:
        await rig.start("valkey", 2, requests_per_minute=8)
        rig.server.call("SAVE")
        assert await rig.statuses([0, 1]) == [200, 200] and await rig.rows()
        if fault == "frozen":  # what it is sent meanwhile is applied when it wakes, and then sent again
            rig.server.signal(signal.SIGSTOP)
        else:
            rig.server.stop(signal.SIGTERM if fault == "stopped" else signal.SIGKILL)
        statuses = await rig.statuses([0] * 6)
        assert statuses[:3] == [200] * 3 and statuses[-1] == 429
        await rig.until(lambda keeper: keeper.problem)
        assert (await rig.admin("health"))["store"]["problem"]
        await asyncio.sleep(3 if fault == "frozen" else 0)
        rig.server.signal(signal.SIGCONT) if fault == "frozen" else await asyncio.to_thread(rig.server.start)
        served = 2 + statuses.count(200)
        (row,) = await rig.rows()
        assert (row["requests"], row["promptTokens"], row["outputTokens"]) == (
            served,
            served * PROMPT,
            served * 10,
        )
    assert PASSWORD not in caplog.text


@either_store
async def test_the_cost_of_engines_is_counted_once_however_many_gateways_there_are(rig, store):
    async with rig:
        began = asyncio.get_running_loop().time()
        await rig.start(store, 3 if store == "valkey" else 1, price=3600)
        await rig.ask()
        await asyncio.sleep(2)
        (row,) = await rig.rows()
        assert 0.5 < row["cost"] <= asyncio.get_running_loop().time() - began


@needs_valkey
async def test_a_write_whose_answer_was_lost_counts_once_at_the_stores_new_address(rig):
    async with rig:
        await rig.start("valkey")
        keeper, address = rig.gateways[0].bookkeeper, StoreConfig(url=f"{rig.server.url}/0")
        await rig.ask()
        await rig.rows()
        write = keeper.store.write

        async def write_and_lose_the_answer(update):
            await write(update)
            raise StoreError("lost")

        keeper.store.write = write_and_lose_the_answer
        await rig.ask()
        await eventually(lambda: requests_in(rig.server) == 2, "the write")
        keeper.configure(address)
        await rig.ask()
        assert [row["requests"] for row in await rig.rows()] == [3]


def requests_in(server):
    (key,) = server.call("KEYS", "*:usage:*")
    return sum(int(count) for field, count in server.call("HGETALL", key).items() if "requests" in field)


@needs_valkey
async def test_after_a_failover_it_leaves_the_old_primary(rig):
    (folder := rig.folder / "second").mkdir()
    async with rig:
        first, second = rig.enter_context(valkey(rig.folder)), rig.enter_context(valkey(folder))
        rig.server = await rig.enter_async_context(address_of(first))
        await rig.start("valkey")
        await rig.ask()
        await rig.rows()
        rig.server.primary = second
        first.call("REPLICAOF", "127.0.0.1", second.port)
        await rig.ask()
        assert [row["requests"] for row in await rig.rows()] == [2] and requests_in(second) == 2


@needs_valkey
async def test_a_store_that_stays_slow_is_not_taken_for_one_that_is_back(rig, monkeypatch, caplog):
    caplog.set_level("INFO")
    async with rig:
        rig.server = await rig.enter_async_context(address_of(rig.enter_context(valkey(rig.folder))))
        await rig.start("valkey", requests_per_minute=100)
        await rig.rows()
        monkeypatch.setattr("setpoint_gateway.accounting.valkey.WRITE_SECONDS", 0.1)
        rig.server.delay = 0.2
        await rig.until(lambda keeper: keeper.problem)
        await eventually(lambda: rig.server.connections > 3, "more tries")
        assert await rig.statuses([0]) == [200] and "The store is back" not in caplog.text


async def test_another_store_gets_only_what_is_new_and_no_cost_from_before(rig):
    async with rig:
        await rig.start("sqlite", price=3600)
        await rig.ask()
        await rig.rows()
        keeper = rig.gateways[0].bookkeeper
        keeper._written_at -= 86400
        keeper.configure(StoreConfig(path=rig.folder / "other.sqlite"))
        await eventually((rig.folder / "other.sqlite").exists, "the other store")
        await rig.ask()
        (row,) = await rig.rows()
        assert row["requests"] == 1 and row["cost"] < 1000


@pytest.mark.parametrize(("damage", "message"), [("text", "not a database"), ("newer", "newer Setpoint")])
async def test_a_ledger_that_cannot_be_read_is_named_and_left_alone_while_serving_goes_on(
    rig, damage, message
):
    path = rig.folder / "usage.sqlite"
    if damage == "text":
        path.write_text("someone's notes " * 20)
    else:
        with closing(sqlite3.connect(path)) as file:
            file.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    async with rig:
        await rig.start("sqlite", tokens_per_day=100)
        assert await rig.statuses([0, 0], 100) == [200, 429]
        assert message in (await rig.admin("health"))["store"]["problem"] and path.read_bytes() == before


@pytest.mark.parametrize(
    ("day", "period", "end"),
    [
        ("2028-02-28", "day", "2028-02-29"),
        ("2027-01-31", "month", "2027-02-01"),
        ("2027-12-01", "month", "2028-01-01"),
    ],
)
def test_when_a_period_ends(day, period, end):
    assert Period(period).end_after(date.fromisoformat(day)).isoformat() == f"{end}T00:00:00+00:00"
