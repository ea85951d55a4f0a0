import pytest
from pydantic import TypeAdapter, ValidationError

from setpoint_gateway.config import GatewayConfig, key_digest
from setpoint_operator.control.routes import own_config, pool_of, with_keys
from setpoint_operator.manifest import parse_spec
from setpoint_operator.spec.tenancy import AutoscalingSpec, TenantKeys, Tenants, tenant_keys
from setpoint_tuner.controller import follow_spec
from testkit.manifests import TENANT


def tenants(*names, **fields):
    return TypeAdapter(Tenants).validate_python(
        [{"name": name, "keySecretRef": {"name": name, "key": "token"}} | fields for name in names]
    )


def test_the_config_has_quotas_and_targets_and_keys_only_as_digests():
    specs = tenants("search", weight=2, tokensPerMinute=600, priorityClass="batch")
    fields = {"model": "org/model", "slo": {"latency": "8s", "interTokenLatency": "100ms"}, "tenants": specs}
    spec = parse_spec(fields | {"autoscaling": {"minReplicas": 0, "maxReplicas": 2}})
    keys = tenant_keys(specs, {"search": {"token": b"sk-secret"}})
    config = own_config(pool_of("chat", spec, "admin-token"), spec, keys, replicas=2)
    (tenant,) = config.tenants
    assert (tenant.weight, tenant.tokens_per_minute, tenant.priority_class) == (2, 600, "batch")
    assert tenant.key_digests == [key_digest("sk-secret")]
    assert (config.targets.latency, config.waking.hold_seconds, config.replicas) == (8, 600, 2)
    assert "sk-secret" not in config.model_dump_json()
    assert GatewayConfig.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    "saved", [b"sk-1\n", b" sk-1\r\n\r\n", b"\xef\xbb\xbfsk-1", "sk-1\r\n".encode("utf-16")]
)
def test_a_key_is_the_same_however_its_file_was_saved(saved):
    assert tenant_keys(tenants("a"), {"a": {"token": saved}}).digests == {"a": [key_digest("sk-1")]}


def test_a_bad_secret_locks_out_its_tenant_alone():
    secrets = {
        "good": {"token": b"old\nnew"},
        "misnamed": {"tokn": b"x"},
        "empty": {"token": b"\n"},
        "binary": {"token": b"\x80\x00"},
        "twin-1": {"token": b"same"},
        "twin-2": {"token": b"same"},
    }
    keys = tenant_keys(tenants("absent", *secrets), secrets)
    assert {name: len(digests) for name, digests in keys.digests.items() if digests} == {"good": 2}
    assert keys.locked_out.keys() == {"absent", *secrets} - {"good"}
    assert keys.locked_out["absent"] == "Secret absent is missing"


@pytest.mark.parametrize(
    ("fields", "settled_at", "sheds"),
    [
        ({}, None, False),
        ({}, 1.0, True),
        ({"tuning": {"mode": "Disabled"}}, None, True),
        ({"tuning": {"mode": "Recommend"}}, 1.0, False),
        ({"tuning": {"bounds": {"maxNumSeqs": {"min": 4, "max": 4}}}}, None, True),
        ({"tenants": [{"name": "a", "keySecretRef": {"name": "a", "key": "k"}}]}, None, True),
        ({"gateway": {"shedding": "Always"}}, None, True),
        ({"gateway": {"shedding": "Never"}}, 1.0, False),
    ],
)
def test_requests_wait_for_a_tuner_that_may_yet_make_room(fields, settled_at, sheds):
    spec = parse_spec({"model": "m", "slo": {"latency": "1s"}} | fields)
    tuner = follow_spec(None, spec.policy(), 0).model_copy(update={"settled_at": settled_at})
    gateway = spec.gateway.resolved(spec.policy(), tuner, has_tenants=bool(spec.tenants))
    config = pool_of("chat", spec.model_copy(update={"gateway": gateway}), "")
    assert config.targets.latency == (1 if sheds else None)


def test_contradictions_are_refused():
    with pytest.raises(ValidationError, match="a is there 2 times"):
        tenants("a", "a")
    with pytest.raises(ValidationError, match=r"minReplicas \(3\) must be at most maxReplicas \(2\)"):
        AutoscalingSpec(minReplicas=3, maxReplicas=2)


def test_while_suspended_tenants_come_and_one_that_goes_leaves_the_door_shut():
    config = with_keys(
        GatewayConfig(), parse_spec({"model": "m", "tenants": [TENANT]}).tenants, TenantKeys({}, {})
    )
    assert [each.name for each in with_keys(config, [], TenantKeys({}, {})).tenants] == [TENANT["name"]]
