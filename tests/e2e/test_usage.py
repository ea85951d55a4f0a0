"""A budget and its ledger with a real engine: under `setpoint up`, and through two gateways on a cluster."""

import json
import os
import subprocess

import pytest

from testkit.engines.serving import Http
from testkit.engines.valkey import PASSWORD, valkey
from testkit.manifests import secret
from testkit.processes import SETPOINT, status_of, wait_for
from testkit.sites import site

TENANTS = [{"name": "search", "keySecretRef": {"name": "keys", "key": "search"}, "tokensPerMonth": 100}]
KEYS, STORE = secret("keys", search="sk-search"), {"urlSecretRef": {"name": "valkey", "key": "url"}}


def ask(where):
    body = {"prompt": [5] * 40, "max_tokens": 20, "ignore_eos": True}
    return Http(where.url).call("POST", "/v1/completions", body, token="sk-search")


def usage(where):
    flags, variables = where.whereabouts
    command = [*SETPOINT, "usage", "--json", *map(str, flags[-2:])]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))["rows"]


def totals(where):
    return [sum(row[name] for row in usage(where)) for name in ("promptTokens", "outputTokens")]


@pytest.mark.slow
def test_under_up_a_budget_and_the_ledger_outlast_it(tiny_model, tmp_path):
    for statuses, used in (([200], [40, 20]), ([200, 429], [80, 40])):
        with site("local", tmp_path) as where:
            where.apply({"model": tiny_model, "tenants": TENANTS, "pricePerHour": 3600}, KEYS)
            wait_for(lambda: status_of(f"{where.url}/ready") == 200, where.logs, seconds=300)
            assert [ask(where).status for _ in statuses] == statuses
            wait_for(lambda used=used: totals(where) == used, where.logs)
    (row,) = usage(where)
    assert (row["tenant"], row["model"]) == ("search", tiny_model) and row["cost"] > 1


@pytest.mark.cluster
def test_on_a_cluster_gateways_share_it_and_status_tells_of_an_outage(tiny_model, tmp_path):
    def store_is(truth):
        wait_for(lambda: (now := where.status().condition("StoreReady")) and now.status == truth, where.logs)

    spec = {"model": tiny_model, "tenants": TENANTS, "gateway": {"replicas": 2}}
    with site("cluster", tmp_path) as where, valkey(tmp_path) as server:
        with pytest.raises(Exception, match="need the gateway to have a store"):
            where.apply(spec, KEYS)
        where.apply(
            spec | {"gateway": {"replicas": 2, "store": STORE}}, KEYS, secret("valkey", url=server.url)
        )
        where.wait_until_ready()
        store_is("True")
        assert ask(where).status == 200
        wait_for(lambda: totals(where) == [40, 20], where.logs)
        server.stop()
        store_is("False")
        assert ask(where).status == 200 and where.status().condition("Ready").status == "True"
        assert PASSWORD not in where.status().model_dump_json() + where.logs()
        server.start()
        store_is("True")
        wait_for(lambda: totals(where) == [80, 40], where.logs)
        assert "resets at" in ask(where).json["error"]["message"]
