"""How many gateways run, and what their store needs."""

import pytest
import yaml

from setpoint_operator.control.gateway_scaling import next_scaling, scaled
from setpoint_operator.manifest import ManifestError, parse_bundle
from setpoint_operator.spec import SharedGatewaySpec
from setpoint_operator.spec.tenancy import store_config

TENANT, STORE = (
    {"name": "a", "keySecretRef": {"name": "k", "key": "a"}},
    {"urlSecretRef": {"name": "v", "key": "url"}},
)


def counts(loads, **fields):
    """For each second and the cores in use then."""
    spec, scaling = SharedGatewaySpec.model_validate(fields), None
    for now, cores in loads:
        scaling = next_scaling(scaling, cores, spec, spec.tenants, now)
        yield scaled(spec, spec.tenants, scaling).replicas


def test_gateways_are_added_at_once_and_removed_after_five_quiet_minutes():
    loads = [(0, 0.2), (10, 0.95), (20, 1.9), (30, None), (200, 1.9), (210, 0.1), (490, 0.1), (510, 0.1)]
    assert list(counts(loads)) == [1, 2, 4, 4, 4, 4, 4, 1]


@pytest.mark.parametrize(
    ("fields", "most"), [({}, 1), ({"store": STORE}, 8), ({"maxReplicas": 3}, 3), ({"replicas": 12}, 12)]
)
def test_none_is_added_unasked_where_that_would_divide_quotas(fields, most):
    assert list(counts([(0, 50)], tenants=[TENANT | {"tokensPerMinute": 9}], **fields)) == [most]


@pytest.mark.parametrize("kind", ["LLMGateway", "LLMDeployment"])
def test_on_a_cluster_a_budget_needs_a_store(kind):
    def manifest(**front):
        spec = {"tenants": [TENANT | {"tokensPerMonth": 9}]}
        spec |= front if kind == "LLMGateway" else {"model": "a/b", "gateway": front}
        document = {
            "apiVersion": "setpoint.dev/v1alpha1",
            "kind": kind,
            "metadata": {"name": "a"},
            "spec": spec,
        }
        return yaml.safe_dump(document).encode()

    assert (
        parse_bundle(manifest()).names == parse_bundle(manifest(store=STORE), for_cluster=True).names == ["a"]
    )
    with pytest.raises(ManifestError, match="need the gateway to have a store"):
        parse_bundle(manifest(), for_cluster=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stores_url_is_read_as_it_was_saved_and_never_quoted(encoding):
    store = SharedGatewaySpec.model_validate({"store": STORE}).store
    good, bad = (
        store_config(store, {"v": {"url": text.encode(encoding)}}, "a")
        for text in ("valkey://:secret@v:6379\r\n", "http://:secret@v")
    )
    assert good.url == "valkey://:secret@v:6379" and "secret@" not in repr(good) + repr(bad)
    assert not bad.url and "redis://" in bad.problem
    assert store_config(store, {}, "a").problem == "Secret v is missing"
