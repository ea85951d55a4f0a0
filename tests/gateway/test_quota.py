import pytest

from setpoint_gateway.demand import Demand
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.tenancy.quota import Quota
from setpoint_gateway.tenancy.tenants import Tenant
from testkit.engines.gateways import tenant


def test_debt_is_paid_off_at_the_quotas_rate_and_idling_saves_up_one_minute():
    quota = Quota()
    quota.set_limit(600, now=0)
    quota.spend(899, now=0)
    assert (quota.seconds_until_open(0), quota.seconds_until_open(30)) == (30, 0)
    assert list(quota.headers("tokens", 0).values()) == ["600", "0", "1m30s"]
    assert list(quota.headers("tokens", 9999).values()) == ["600", "600", "0s"]


@pytest.mark.parametrize(
    ("spent", "lowered_at", "wait"), [(60_000, 3600, 0), (60_000, 0, 1), (60_030, 0, 31)]
)
def test_lowering_a_quota_keeps_a_debt_and_makes_none(spent, lowered_at, wait):
    quota = Quota()
    quota.set_limit(60_000, now=0)
    quota.spend(spent, now=0)
    quota.set_limit(60, now=lowered_at)
    assert quota.seconds_until_open(lowered_at) == wait


@pytest.mark.parametrize(("gateways", "admitted"), [(1, 6), (3, 2), (12, 1)])
def test_each_gateway_allows_its_part_of_a_quota(gateways, admitted):
    who = Tenant("a")
    who.configure(tenant("a", requests_per_minute=6), gateways, now=0)
    for _ in range(admitted):
        with who.visit(0):
            pass
    with pytest.raises(RefusalError, match="requests a minute") as refusal, who.visit(0):
        pass
    assert refusal.value.response().headers["Retry-After"] == str(10 * gateways)


@pytest.mark.parametrize(("max_tokens", "reserved"), [(1, 256), (100, 1)])
def test_only_answers_that_end_by_themselves_lower_what_is_reserved(max_tokens, reserved):
    who = Tenant("a")
    for _ in range(50):
        who.learn(Demand(max_tokens=max_tokens), prompt_tokens=5, output_tokens=1)
    assert who.expected_output(Demand(max_tokens=4000)) == reserved
