import json
from collections import Counter

import pytest

from setpoint_engine.core.wire import Progress
from setpoint_gateway.demand import Demand, read_demand
from setpoint_gateway.engines.prefixes import PrefixIndex
from setpoint_gateway.engines.routing import choose, in_order_of_use
from testkit.engines.gateways import backend_with

OPENING = [{"role": "user", "content": "Tell me more. " * 400}]
FOLLOW_UP = [*OPENING, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Please."}]


def demand(tenant="", **body):
    return read_demand(json.dumps(body).encode(), tenant)


def engine(running=0, *, has_seen=None, **load):
    backend = backend_with(requests=[Progress(str(i), 0, 1, True, 0, 1) for i in range(running)], **load)
    if has_seen:
        backend.prefixes.add(demand(messages=has_seen).blocks, None)
    return backend


def test_a_conversation_returns_to_its_engine_unless_that_is_much_busier_or_full():
    def goes_back(familiar):
        return choose([engine(4), familiar], demand(messages=FOLLOW_UP)) is familiar

    assert goes_back(engine(9, has_seen=OPENING))
    assert not goes_back(engine(11, has_seen=OPENING))
    assert not goes_back(engine(4, has_seen=OPENING, kv_usage=0.95))


def test_new_conversations_spread_at_random_among_equals():
    equals, busier = [engine(1), engine(1)], engine(2)
    chosen = Counter(choose([busier, *equals], demand(messages=OPENING)) for _ in range(400))
    assert chosen.keys() == set(equals) and min(chosen.values()) > 120


def test_no_prefix_matches_across_tenants_or_salts():
    index = PrefixIndex()
    index.add(demand("a", prompt=[5] * 100).blocks, None)
    assert index.match(demand("a", prompt=[5] * 70 + [6] * 70).blocks) == 64
    assert index.match(demand("b", prompt=[5] * 100).blocks) == 0
    assert index.match(demand("a", prompt=[5] * 100, cache_salt="x").blocks) == 0


def test_the_index_forgets_what_the_cache_has_no_room_for_from_the_end():
    index, old, new = PrefixIndex(), demand(prompt=[1] * 128), demand(prompt=[2] * 64)
    for each in (old, new):
        index.add(each.blocks, 128)
    assert (index.match(old.blocks), index.match(new.blocks)) == (64, 64)


def test_a_null_field_hides_no_demand():
    body = {"prompt": ["x" * 400] * 8, "n": 4}
    assert demand(**body, messages=None) == demand(**body)
    assert (demand(**body).sequences, demand(**body).prompt_tokens) == (32, 800)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"7",
        b'"messages"',
        b'{"prompt": []}',
        b'{"prompt": [-1]}',
        b'{"messages": [1]}',
        b"[" * 9999,
    ],
    ids=lambda body: body[:20].decode(),
)
def test_a_body_that_makes_no_sense_is_left_for_the_engine_to_refuse(body):
    assert read_demand(body, "") == Demand(prompt_tokens=len(body) // 4)


@pytest.mark.parametrize("stray", [{"input": 1}, {"prompt": "a"}, {"stream": "true"}])
def test_a_stray_field_makes_no_request_look_free(stray):
    read = demand(**{"messages": OPENING, "stream": True} | stray)
    assert read.prompt_tokens > 1000 and b'"include_usage":true' in read.usage_options


@pytest.mark.parametrize(("running", "is_taken_back"), [(0, False), (2, False), (3, True)])
def test_an_engine_that_is_lent_to_a_probe_comes_last_until_the_others_are_crowded(running, is_taken_back):
    lent, others = engine(lent_until_crowd=3), [engine(running), engine(3)]
    assert in_order_of_use([lent, *others]) == ([[lent], others] if is_taken_back else [others, [lent]])
    assert in_order_of_use([lent])[0] == [lent]
