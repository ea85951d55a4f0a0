"""A real engine that is lent to a probe."""

import pytest

from setpoint_engine.core.fingerprints import HASH_BYTES, fingerprint
from setpoint_engine.core.wire import REQUEST_ID_HEADER
from testkit.engines.serving import Gate, serving
from testkit.processes import ADMIN_TOKEN, wait_for

NAME, KNOBS = "setpoint-probe-1", {"maxNumSeqs": 3}
REQUEST = {"prompt": [5] * 20, "max_tokens": 200, "ignore_eos": True}


@pytest.fixture
def server(tiny_model):
    with serving(tiny_model) as server:
        yield server


def lend(server, **terms):
    terms = {"name": NAME, "seconds": 60, "crowd": 2, "knobs": KNOBS} | terms
    return server.call("PUT", "/admin/probe", terms, token=ADMIN_TOKEN)


def probe(server, name=NAME):
    return server.send("POST", "/v1/completions", REQUEST, headers={REQUEST_ID_HEADER: f"{name}/0"})


def status_of(connection):
    try:
        return connection.getresponse().status
    finally:
        connection.close()


def test_a_probes_records_are_kept_apart_from_users(server):
    assert lend(server).json == {"users": 0} and server.knobs()["maxNumSeqs"] == 3
    assert status_of(probe(server)) == 200 and server.engine.load().lent_until_crowd == 2
    users, probes = server.engine.report({}), server.engine.report({"probe": "1"})
    assert (users.requests, users.steps, len(probes.requests), len(probes.steps)) == ([], [], 1, 200)


def test_a_users_request_ends_the_loan_and_meets_none_of_the_probes_work_or_knobs(server):
    usual, gate = server.knobs(), Gate(server.engine)
    lend(server)
    probing = probe(server)
    wait_for(lambda: gate.arrivals, "the probe's first step")
    assert server.engine.load().requests == []
    user = server.send("POST", "/v1/completions", {"prompt": "Hello", "max_tokens": 3, "ignore_eos": True})
    assert status_of(probing) == 409
    gate.open()
    assert status_of(user) == 200 and server.knobs() == usual
    assert {step.running for step in server.engine.report({}).steps} <= {0, 1}
    assert "a user's request needed the replica" in lend(server).text
    assert server.engine.load().lent_until_crowd is None and server.load() == (0, 0, 0)


def test_a_loan_that_nobody_renews_leaves_no_request_or_knob_behind(server):
    usual, gate = server.knobs(), Gate(server.engine)
    lend(server)
    probing = probe(server)
    wait_for(lambda: gate.arrivals, "the probe's first step")
    lend(server, seconds=0.05)
    assert status_of(probing) == 409
    gate.open()
    wait_for(lambda: server.engine.is_idle and server.knobs() == usual, "the engine to be as it was")
    assert "its lease ran out" in lend(server).text


def test_only_the_probe_that_has_the_engine_may_send(server):
    assert status_of(probe(server)) == 409
    lend(server)
    assert status_of(probe(server, "setpoint-probe-2")) == 409


def test_bad_terms_are_refused(server):
    wrong = [{"name": "trial"}, {"seconds": 3600}, {"seconds": "1"}, {"crowd": -1}, {"knobs": {"speed": 2}}]
    assert [lend(server, **terms).status for terms in wrong] == [400] * len(wrong)
    assert server.call("PUT", "/admin/probe", {}).status == 401


def test_records_show_how_much_requests_share_and_are_salted(server):
    def hashes(server, *prompts):
        for prompt in prompts:
            server.complete(prompt=prompt, max_tokens=1)
        records, size = server.engine.report({}).requests, 2 * HASH_BYTES
        return [[e.prefixes[at : at + size] for at in range(0, len(e.prefixes), size)] for e in records]

    first, second = hashes(server, [7] * 64, [7] * 40 + [8] * 24)
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, True, False, False]
    assert "".join(first) != fingerprint([7] * 64, b"", b"")
