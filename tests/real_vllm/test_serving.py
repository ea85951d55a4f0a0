"""A vLLM that serves a real model, under `setpoint up` and on a cluster. `make check-vllm` runs these."""

import json
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import OpenAI

from setpoint_tuner.state import Phase
from testkit.background import in_background
from testkit.engines.serving import Http
from testkit.engines.vllm import VLLM, serving_variables, vllm_spec
from testkit.load import crowd
from testkit.manifests import secret, tenant, write_manifest
from testkit.processes import REAL_MODEL, SETPOINT, wait_for
from testkit.sites import site

pytestmark = pytest.mark.timeout(1800)
SPEC = vllm_spec(REAL_MODEL, "--enable-auto-tool-choice", "--tool-call-parser=hermes", dtype="float32")
SPEC |= {"servedModelName": "smol", "gateway": {"shedding": "Never"}, "tuning": {"mode": "Disabled"}}
HELLO = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]


def apply(where, spec, *beside):
    where.apply(spec, *beside)
    where.wait_until_ready()


@pytest.fixture(scope="module", params=["local", "cluster"])
def served(request, tmp_path_factory):
    with site(request.param, tmp_path_factory.mktemp(request.param)) as where:
        apply(where, SPEC)
        yield where


def test_it_starts_at_vllms_own_defaults(served):
    knobs = Http(served.engine_urls()[0]).call("GET", "/admin/knobs", token=served.admin_token).json
    assert list(knobs.values())[:3] == [128, 2048, 2048]
    assert served.status().tuning.knobs.by_name() == knobs


def test_greedy_output_is_unchanged_under_random_knobs(served):
    rng, engine, client = random.Random(0), Http(served.engine_urls()[0]), Http(served.url).openai
    prompts = [
        f"{n}. " + "The keeper climbed the stairs and lit the lamp. " * rng.randint(1, 20) for n in range(16)
    ]

    def answers(salt):
        def answer(prompt):
            extra = {"ignore_eos": True, "cache_salt": salt}
            options = {"max_tokens": 32, "temperature": 0, "extra_body": extra, "timeout": 600}
            return client.completions.create(model="smol", prompt=prompt, **options).choices[0].text

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(answer, prompts))

    def shuffle(done):
        while not done.wait(0.1):
            budget = rng.choice([1, 7, 33, 200, 2048])
            knobs = {"maxNumSeqs": rng.randint(1, min(budget, 16)), "maxNumBatchedTokens": budget}
            knobs["chunkSize"] = rng.randint(1, budget)
            statuses.append(engine.call("PATCH", "/admin/knobs", knobs, token=served.admin_token).status)

    expected, statuses = answers("steady"), []
    with in_background(shuffle):
        assert answers("shuffled") == expected
    assert len(statuses) > 20 and set(statuses) == {200}


def test_the_trial_of_an_operator_that_is_gone_ends_by_itself(served):
    def report():
        return engine.call("GET", f"/admin/records?steps={1 << 40}", token=served.admin_token).json

    poor = SPEC["engine"] | {"maxNumSeqs": 1, "maxNumBatchedTokens": 32}
    engine, before = Http(served.engine_urls()[0]), served.engine_processes()
    apply(served, SPEC | {"engine": poor, "slo": {"timeToFirstToken": "500ms"}, "tuning": {"mode": "Apply"}})
    with crowd(served.url, clients=8) as traffic:
        wait_for(lambda: report()["lease"], lambda: f"a trial: {served.status()}", seconds=600, every=0.2)
        with served.without_operator():
            last_good = served.status().tuning.knobs.max_num_seqs
            assert report()["knobs"]["max_num_seqs"] != last_good
            wait_for(lambda: not report()["lease"], "the lease to end", every=0.5)
            assert report()["knobs"]["max_num_seqs"] == last_good
    assert [each.error for each in traffic.samples if each.error] == []
    assert served.engine_processes() == before


def test_a_rollout_under_load_loses_no_request(served):
    apply(served, SPEC)
    before = served.engine_processes()
    with crowd(served.url, clients=4) as traffic:
        apply(served, SPEC | {"engine": SPEC["engine"] | {"gpuMemoryUtilization": 0.5}})
        wait_for(lambda: not served.engine_processes() & before, "the old engine to exit", seconds=120)
        count = len(traffic.samples)
        wait_for(lambda: len(traffic.samples) > count + 8, "the new engine to serve", seconds=120)
    assert [each.error for each in traffic.samples if each.error] == []
    assert served.status().tuning.knobs.gpu_memory_utilization == 0.5


@pytest.fixture(scope="module")
def shared(served):
    engine = SPEC["engine"] | {"gpuMemoryUtilization": 0.5}
    keys = [secret(f"{name}-key", token=f"sk-{name}") for name in "ab"]
    apply(served, SPEC | {"engine": engine, "tenants": [tenant("a"), tenant("b")]}, *keys)
    wait_for(lambda: Http(served.engine_urls()[0]).call("GET", "/v1/models").status == 401, "it to close")
    return served


def billed(where):
    gateway = Http(where.url, admin_token=where.admin_token)
    wait_for(lambda: not gateway.metric("setpoint_gateway_open_requests"), "requests to be settled")
    name = "setpoint_gateway_tenant_tokens_total"
    return [gateway.metric(name, tenant="a", kind=kind) for kind in ("prompt", "output")]


def test_with_tenants_every_route_is_closed_but_to_the_gateway(shared):
    engine = Http(shared.engine_urls()[0])
    for path in ("/v1/completions", "/tokenize", "/invocations", "/v1/messages", "/docs", "/admin/knobs"):
        assert engine.call("POST", path, {"prompt": "Hi"}, token="sk-a").status == 401
    assert [engine.call("GET", path).status for path in ("/health", "/ready", "/metrics")] == [200] * 3
    assert Http(shared.url).call("POST", "/tokenize", {"prompt": "Hi"}, token="sk-a").json["count"] == 1


def test_tenants_share_no_prefix(shared):
    body = {"prompt": "The lamp was lit. " * 60, "max_tokens": 1}
    answers = [Http(shared.url).call("POST", "/v1/completions", body, token=f"sk-{name}") for name in "aab"]
    assert [each.json["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers] == [0, 256, 0]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Once upon", "max_tokens": 9, "n": 2, "ignore_eos": True}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 9, "ignore_eos": True}),
        ("/v1/responses", {"input": HELLO[0]["content"], "max_output_tokens": 9, "temperature": 0}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9, "temperature": 0}),
    ],
)
def test_each_route_is_billed_by_vllms_own_count_streamed_or_not(shared, path, body):
    gateway, body, start = (
        Http(shared.url, admin_token=shared.admin_token),
        body | {"model": "smol"},
        billed(shared),
    )
    usage = gateway.call("POST", path, body, token="sk-a").json["usage"]
    prompt = usage.get("prompt_tokens") or usage["input_tokens"]
    used = [prompt, usage.get("completion_tokens") or usage["output_tokens"]]
    assert billed(shared) == [was + count for was, count in zip(start, used, strict=True)]

    events = gateway.call("POST", path, body | {"stream": True}, token="sk-a").text
    assert billed(shared) == [was + 2 * count for was, count in zip(start, used, strict=True)]
    assert '"choices":[]' not in events and '"error":{' not in events
    assert gateway.metric("setpoint_gateway_requests_total", ending="failed") == 0


def test_a_tool_call_passes(shared):
    schema = {"type": "object", "properties": {"lit": {"type": "boolean"}}, "required": ["lit"]}
    tool = {
        "type": "function",
        "function": {"name": "lamp", "strict": True, "parameters": schema | {"additionalProperties": False}},
    }
    answer = OpenAI(base_url=f"{shared.url}/v1", api_key="sk-a").chat.completions.create(
        model="smol",
        messages=HELLO,
        tools=[tool],
        tool_choice={"type": "function", "function": {"name": "lamp"}},
        temperature=0,
        max_tokens=100,
    )
    assert answer.choices[0].message.tool_calls, answer
    assert json.loads(answer.choices[0].message.tool_calls[0].function.arguments).keys() == {"lit"}


def test_an_abandoned_request_is_billed_for_what_was_done(shared):
    start, body = billed(shared), {"prompt": [5] * 10, "max_tokens": 4000, "ignore_eos": True}
    engine = Http(shared.engine_urls()[0])
    before = engine.metric("vllm:generation_tokens_total")
    connection = Http(shared.url).send("POST", "/v1/completions", body, token="sk-a")
    wait_for(lambda: engine.metric("vllm:generation_tokens_total") > before + 20, "twenty tokens")
    connection.close()
    prompt, output = (now - was for now, was in zip(billed(shared), start, strict=True))
    time.sleep(1)
    assert (prompt, output) == (
        10,
        pytest.approx(engine.metric("vllm:generation_tokens_total") - before, abs=3),
    )


def test_an_unknown_version_serves_at_the_specs_knobs_and_status_says_why(tmp_path):
    (claim := tmp_path / "vllm-9.0.0+cpu.dist-info").mkdir()
    (claim / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm\nVersion: 9.0.0+cpu\n")
    spec = vllm_spec(REAL_MODEL, maxNumSeqs=2) | {"slo": {"latency": "60s"}, "tenants": [tenant("a")]}
    spec["pod"]["env"] += [{"name": "PYTHONPATH", "value": str(tmp_path)}]
    with site("local", tmp_path) as where:
        apply(where, spec, secret("a-key", token="sk-a"))
        tuning, engine = where.status().tuning, Http(where.engine_urls()[0])
        assert (tuning.phase, tuning.knobs.max_num_seqs) == (Phase.DISABLED, 2)
        assert "vLLM 9.0.0+cpu isn't one that the plugin knows" in where.status().condition("Tuning").message
        assert engine.complete().status == 401

        body, seen = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True}, set()
        with ThreadPoolExecutor(5) as pool:
            calls = [
                pool.submit(Http(where.url).call, "POST", "/v1/completions", body, token="sk-a")
                for _ in range(5)
            ]
            while not all(call.done() for call in calls):
                seen.add(engine.metric("vllm:num_requests_running"))
                time.sleep(0.1)
        assert ([call.result().status for call in calls], max(seen)) == ([200] * 5, 2)


@pytest.mark.parametrize(
    ("model", "path", "body"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "/v1/embeddings", {"input": ["a lamp", "a keeper"] * 20}),
        (
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            "/v1/rerank",
            {"query": "light", "documents": ["a lamp", "a cat"]},
        ),
    ],
)
def test_a_pooling_model_is_served_and_billed_whatever_the_chunk(tmp_path, model, path, body):
    with site("local", tmp_path) as where:
        spec = vllm_spec(model, maxNumSeqs=4, chunkSize=1) | {"tenants": [tenant("a")]}
        apply(where, spec, secret("a-key", token="sk-a"))
        answer = Http(where.url).call("POST", path, body, token="sk-a")
        assert billed(where) == [answer.json["usage"]["prompt_tokens"], 0]
        report = Http(where.engine_urls()[0]).call("GET", "/admin/records", token=where.admin_token).json
        assert sum(each["prompt_tokens"] for each in report["requests"]) == billed(where)[0]


def test_profile_and_plan(tmp_path):
    def setpoint(*arguments):
        env = os.environ | serving_variables() | {"SETPOINT_VLLM": str(VLLM)}
        ran = subprocess.run([*SETPOINT, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    flags = ["--runtime=vllm", "--seconds=15", "--enforce-eager"]
    assert "by vLLM 0.32" in setpoint("profile", REAL_MODEL, "-o", "smol.json", *flags)
    write_manifest(tmp_path / "m.yaml", **vllm_spec(REAL_MODEL), slo={"timeToFirstToken": "5s"})
    rows = "".join(f"{second},200,40\n" for second in range(100))
    (tmp_path / "trace.csv").write_text(f"time_s,prompt_tokens,output_tokens\n{rows}")
    plan = json.loads(
        setpoint("plan", "m.yaml", "--trace=trace.csv", "--profile=smol.json", "--settings=10", "--json")
    )
    assert not plan["simulated"] and list(plan["start"]["knobs"].values())[:3] == [128, 2048, 2048]
    assert plan["best"]["tokensPerSecond"] >= plan["start"]["tokensPerSecond"] > 0
