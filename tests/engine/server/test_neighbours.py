"""What a request costs is bounded, is charged to its tenant, and stops when its client leaves."""

import json
import select
import threading
import time
import tracemalloc
from types import SimpleNamespace

import psutil
import pytest

from setpoint_engine.core.wire import USAGE_HEADER, Usage
from setpoint_engine.model.grammar import matching as grammar
from setpoint_engine.server.answers import answer
from setpoint_engine.server.bodies.limits import MAX_LOGPROB_ENTRIES
from setpoint_engine.server.jobs import job
from setpoint_engine.server.sharing import workers
from testkit.engines.serving import Gate, serving
from testkit.processes import ADMIN_TOKEN, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def sent_by(tenant, request_id="any"):
    return {
        "X-Setpoint-Gateway": ADMIN_TOKEN,
        "X-Setpoint-Tenant": tenant,
        "X-Setpoint-Priority": "4" if tenant == "batch" else "0",
        "X-Request-Id": request_id,
    }


def ask_for_bill(server, request_id):
    return server.send("GET", f"/admin/usage?request={request_id}", token=ADMIN_TOKEN)


def bill_from(connection):
    return Usage(**json.load(connection.getresponse()))


def is_unanswered(server, connection):
    """A later request has been answered, so this one has had its chance."""
    assert server.call("GET", "/health").status == 200
    return not select.select([connection.sock], [], [], 0)[0]


def held_to(constant):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": constant}}}
    return {"messages": HELLO, "response_format": wanted}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 4000}] * 38}, "strings"),
        ({"messages": HELLO, "metadata": [{}] * 40_000}, "objects and arrays"),
        ({"messages": HELLO, "metadata": ['"\\', *[[]] * 40_000]}, "objects and arrays"),
    ],
    ids=["empty parts", "an ignored field", "after escapes"],
)
def test_a_body_of_many_parts_is_refused_unbuilt_and_charged(server, monkeypatch, fields, message):
    monkeypatch.delattr("setpoint_engine.server.bodies.parsing.from_json")
    body = json.dumps(fields, separators=(",", ":")).encode()
    response = server.call("POST", CHAT, body, headers=sent_by("other"))
    assert (response.status, message in response.text) == (400, True)
    assert Usage.parse(response.getheader(USAGE_HEADER)) == (len(body) // 1024, 0, 0)


def test_a_body_that_is_refused_unread_still_counts_as_its_tenants_work(server, monkeypatch):
    charges = []
    monkeypatch.setattr(server.engine.workers, "charge", lambda *charge: charges.append(charge))
    assert server.call("POST", CHAT, b" " * (5 << 20), headers=sent_by("other")).status == 413
    wait_for(lambda: ("other", 0.05) in [(caller.tenant, seconds) for caller, seconds in charges], "a charge")


def test_brackets_and_quotes_inside_text_are_not_parts(server):
    assert server.complete(user='{["\\' * 300_000, max_tokens=1).status == 200


def test_text_past_the_context_is_refused_without_encoding_it_all(server, monkeypatch):
    tokenizer, lengths = server.engine.model.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "longest_token", 100)
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    assert server.complete(prompt="x" * 400_000).json["error"]["code"] == "context_length_exceeded"
    assert sum(lengths) < 10_000


def test_a_hang_up_stops_tokenising_and_the_bill_waits_for_that(server, monkeypatch):
    tokenizer, texts, may_go_on = server.engine.model.tokenizer, [], threading.Event()
    encode = tokenizer.encode

    def slowly(text, **how):
        if text != "Hello":
            texts.append(text)
            may_go_on.wait(60)
        return encode(text, **how)

    monkeypatch.setattr(tokenizer, "encode", slowly)
    request = server.send(
        "POST", COMPLETIONS, {"prompt": ["x" * 100] * 1000}, headers=sent_by("batch", "left")
    )
    wait_for(lambda: texts, "tokenising to begin")
    request.close()
    bill = ask_for_bill(server, "left")
    assert server.call("POST", COMPLETIONS, {"prompt": "Hello"}, headers=sent_by("other")).status == 200
    assert is_unanswered(server, bill)
    may_go_on.set()
    assert (bill_from(bill), len(texts)) == ((101, 0, 0), 1)


def test_the_bill_waits_for_the_running_step_and_includes_it(tiny_model):
    with serving(tiny_model) as server:
        gate, body = Gate(server.engine), {"prompt": "Hello", "max_tokens": 99, "ignore_eos": True}
        request = server.send("POST", COMPLETIONS, body, headers=sent_by("batch", "left"))
        gate.allow(3)
        wait_for(lambda: gate.arrivals == 4, "the fourth step to begin")
        request.close()
        wait_for(lambda: server.engine.is_idle, "the hang-up to be noticed")
        bill = ask_for_bill(server, "left")
        assert is_unanswered(server, bill)
        gate.open()
        assert bill_from(bill) == bill_from(ask_for_bill(server, "left")) == (6, 0, 4)
        assert ask_for_bill(server, "unseen").getresponse().status == 404


@pytest.fixture
def trials(monkeypatch):
    """The processes that compile, of which the first is frozen."""
    popen, trials = grammar.subprocess.Popen, []

    def freeze_the_first(*arguments, **options):
        trials.append(trial := popen(*arguments, **options))
        if len(trials) == 1:
            psutil.Process(trial.pid).suspend()
        return trial

    monkeypatch.setattr(grammar.subprocess, "Popen", freeze_the_first)
    return trials


def test_a_better_class_compiles_first_and_a_hang_up_ends_a_compile(server, trials):
    flood = [server.send("POST", CHAT, held_to(0), headers=sent_by("batch", "flood0"))]
    wait_for(lambda: trials, "a compile to begin")
    flood += [
        server.send("POST", CHAT, held_to(i), headers=sent_by("batch", f"flood{i}")) for i in range(1, 270)
    ]
    assert server.call("POST", CHAT, held_to("new"), headers=sent_by("other")).status == 200
    any_object = {"messages": HELLO, "max_tokens": 1, "response_format": {"type": "json_object"}}
    assert server.call("POST", CHAT, any_object, headers=sent_by("other")).status == 200

    for index in reversed(range(len(flood))):
        flood[index].close()
        assert bill_from(ask_for_bill(server, f"flood{index}")) == (0 if index else 2, 0, 0)
    assert [trial.returncode for trial in trials] == [-9, 0, 0]


def behind_a_compile(server, trials, constant):
    sent = [server.send("POST", CHAT, held_to("first"), headers=sent_by("batch"))]
    wait_for(lambda: trials, "a compile to begin")
    sent.append(server.send("POST", CHAT, held_to(constant), headers=sent_by("batch")))
    wait_for(lambda: server.engine.visits.presence.open.total() == 2, "the second request to arrive")
    assert is_unanswered(server, sent[1])
    return sent


def statuses_once_it_goes_on(trials, sent):
    psutil.Process(trials[0].pid).resume()
    wait_for(lambda: select.select([sent[-1].sock], [], [], 0)[0], "the last answer", seconds=120)
    return [each.getresponse().status for each in sent]


def test_a_tenant_takes_no_rest_for_the_time_that_its_compile_waited_for_a_core(
    tiny_model, trials, monkeypatch
):
    with serving(tiny_model) as server:
        sent = behind_a_compile(server, trials, "second")
        monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
        assert statuses_once_it_goes_on(trials, sent) == [200, 200]


def test_a_compile_is_charged_for_its_own_process_and_those_who_wait_for_it_take_no_rest(
    tiny_model, trials, monkeypatch
):
    with serving(tiny_model) as server:
        turns, charges = server.engine.grammars._turns, []

        def charge_an_hour(caller, seconds):
            charges.append(seconds)
            workers.Workers.charge(turns, caller, 3600)

        monkeypatch.setattr(turns, "charge", charge_an_hour)
        monkeypatch.setattr(grammar, "_processor_seconds", lambda _: 1000)
        sent = behind_a_compile(server, trials, "first")
        monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
        assert statuses_once_it_goes_on(trials, sent) == [200, 200]
    assert len(trials) == len(charges) == 1 and 1000 < charges[0] < 1100


def test_logprobs_take_so_little_that_the_limit_fits_the_allowance(tiny_model, monkeypatch):
    for fixed_cost in ("_KEPT_BYTES", "_PART_BYTES"):  # which would hide the rest at this size
        monkeypatch.setattr(answer, fixed_cost, 4096)
    body = {"messages": HELLO, "n": 8, "max_tokens": 100, "logprobs": True, "top_logprobs": 20}
    with serving(tiny_model) as server:
        server.call("POST", CHAT, body | {"max_tokens": 1})  # a first request loads what later ones share
        tracemalloc.start()
        try:
            response = server.send("POST", CHAT, body | {"ignore_eos": True}).getresponse()
            length = sum(map(len, iter(lambda: response.read(4096), b"")))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert length == int(response.getheader("Content-Length"))
    assert peak / (8 * 100 * 21) * MAX_LOGPROB_ENTRIES < 96 << 20


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_written_in_parts_is_the_same(server, monkeypatch, stream):
    def choices():
        fields = {"echo": True, "logprobs": 2, "n": 2, "max_tokens": 3, "return_token_ids": True}
        text = server.complete(prompt="né", stream=stream, **fields).text
        events = [each.removeprefix("data: ") for each in text.split("\n\n") if "choices" in each]
        return sorted((each for event in events for each in json.loads(event)["choices"]), key=str)

    at_once = choices()
    for name in ("_INLINE_ENTRIES", "_PART_BYTES", "_KEPT_BYTES"):
        monkeypatch.setattr(answer, name, 1)
    assert choices() == at_once != []


def test_an_answer_that_outgrows_its_limit_is_stopped(server, monkeypatch):
    monkeypatch.setattr(job, "MAX_UNSENT_BYTES", 1000)
    response = server.complete(max_tokens=4000, ignore_eos=True)
    assert (response.status, "read it as a stream" in response.text) == (400, True)


def test_a_scored_prompt_is_charged_for_each_choice(server):
    body = {"prompt": [5] * 30, "echo": True, "logprobs": 1, "n": 8, "max_tokens": 0}
    response = server.call("POST", COMPLETIONS, body, headers=sent_by("other", "echo"))
    assert response.json["usage"]["total_tokens"] == 30
    assert (
        Usage.parse(response.getheader(USAGE_HEADER))
        == bill_from(ask_for_bill(server, "echo"))
        == (240, 0, 0)
    )


def test_a_hang_up_stops_the_writing(server, monkeypatch):
    tokenizer, calls, may_go_on = server.engine.model.tokenizer, [], threading.Event()

    def slowly(token):
        calls.append(token)
        may_go_on.wait(60)
        return b"x"

    monkeypatch.setattr(tokenizer, "token_bytes", slowly)
    body = {"prompt": [5] * 100, "echo": True, "logprobs": 20, "n": 16, "max_tokens": 0}
    request = server.send("POST", COMPLETIONS, body, headers=sent_by("other", "writing"))
    wait_for(lambda: calls, "the writing to begin")
    request.close()
    bill = ask_for_bill(server, "writing")
    assert is_unanswered(server, bill)
    may_go_on.set()
    assert bill_from(bill) == (1600, 0, 0)
    assert len(calls) < 100


def test_a_lower_class_cannot_fill_the_queue_against_a_better_one(tiny_model):
    with serving(tiny_model, seqs=1, max_waiting=3) as server:
        gate, body = Gate(server.engine), {"prompt": "Hi", "max_tokens": 2}
        full = server.send("POST", COMPLETIONS, body | {"n": 4}, headers=sent_by("batch"))
        wait_for(lambda: server.load()[:2] == (1, 3), "the queue to fill")
        assert server.call("POST", COMPLETIONS, body, headers=sent_by("batch")).status == 503
        better = server.send("POST", COMPLETIONS, body, headers=sent_by("other"))
        wait_for(lambda: server.load()[1] == 4, "it to be queued")
        gate.open()
        assert [each.getresponse().status for each in (better, full)] == [200, 200]
