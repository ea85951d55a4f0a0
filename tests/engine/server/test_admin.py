import pytest

from setpoint_engine.core.config import Preemption
from testkit.engines.serving import Gate, serving
from testkit.processes import ADMIN_TOKEN, wait_for

GAUGES = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
COUNTERS = [
    "prompt_tokens",
    "generation_tokens",
    "request_success",
    "num_preemptions",
    "prefix_cache_queries",
    "prefix_cache_hits",
]
HISTOGRAMS = ["time_to_first_token_seconds", "inter_token_latency_seconds", "e2e_request_latency_seconds"]
HISTOGRAMS += ["request_queue_time_seconds", "iteration_tokens_total"]


def test_all_four_knobs_change_under_running_streams(tiny_model):
    def stream(prompt):
        return server.openai.completions.create(
            model="tiny",
            prompt=prompt,
            max_tokens=60,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True},
        )

    def text(chunks):
        return "".join(chunk.choices[0].text for chunk in chunks)

    with serving(tiny_model) as server:
        prompts = [f"prompt {index} " * 5 for index in range(6)]
        expected = [text(stream(prompt)) for prompt in prompts]
        gate = Gate(server.engine)
        streams = list(map(stream, prompts))
        for values in ((2, 4, 1, 0.6), (8, 4096, 7, 0.95), (1, 1, 1, 0.7)):
            before = server.metric("vllm:iteration_tokens_total_count")
            knobs = dict(zip(server.knobs(), values, strict=True))
            assert server.set_knobs(**knobs).json == knobs == server.knobs()
            gate.allow(10)
            wait_for(
                lambda until=before + 10: server.metric("vllm:iteration_tokens_total_count") == until,
                "ten steps",
            )
        gate.open()
        assert list(map(text, streams)) == expected
        steps = server.engine.report({}).steps
        assert {step.prefill_tokens + step.decodes for step in steps if step.revision == 3} == {1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"maxNumSeqs": 2000}, "maxNumSeqs must be from 1 to 1024"),
        ({"maxNumSeqs": 2, "chunkSize": 4096}, "chunkSize (4096) must be at most maxNumBatchedTokens (2048)"),
        ({"maxNumSeqs": 2, "gpuMemoryUtilization": 0.001}, "leaves no KV cache"),
        ({"speed": 11}, "not a knob"),
    ],
)
def test_a_refused_change_changes_nothing(server, changes, message):
    before, response = server.knobs(), server.set_knobs(**changes)
    assert (response.status, message in response.json["error"]["message"]) == (400, True)
    assert server.knobs() == before


def test_a_lease_ends_by_itself_unless_the_knobs_are_kept(server):
    before = server.knobs()
    assert server.set_knobs("?lease=one&leaseSeconds=600", maxNumSeqs=3).json["maxNumSeqs"] == 3
    server.set_knobs("?lease=two&leaseSeconds=0.05", maxNumSeqs=4)
    wait_for(lambda: server.knobs() == before, "the last good knobs to return")

    server.set_knobs("?lease=three&leaseSeconds=600", maxNumSeqs=5)
    server.set_knobs(maxNumSeqs=5)
    server.set_knobs("?leaseSeconds=0", maxNumSeqs=6)
    wait_for(lambda: server.knobs()["maxNumSeqs"] == 5, "the kept knobs to return")


def test_admin_needs_its_token_and_is_closed_without_one(server, tiny_model):
    assert [server.call("GET", "/admin/knobs", token=token).status for token in (None, "wrong")] == [401, 401]
    with serving(tiny_model, admin_token=None) as closed:
        assert [closed.call("GET", "/admin/records", token=token).status for token in (None, "None")] == [
            403,
            403,
        ]


def test_records_are_read_by_cursor_and_hold_no_text(server):
    start = server.call("GET", "/admin/records", token=ADMIN_TOKEN).json
    server.complete(prompt="a secret", max_tokens=3, ignore_eos=True)
    query = f"steps={start['step_cursor']}&requests={start['request_cursor']}"
    report = server.call("GET", f"/admin/records?{query}", token=ADMIN_TOKEN)
    assert [(s["prefill_tokens"], s["decodes"], s["context"]) for s in report.json["steps"]] == [
        (9, 0, 45),
        (0, 1, 10),
        (0, 1, 11),
    ]
    (record,) = report.json["requests"]
    assert (record["prompt_tokens"], record["output_tokens"], len(record["gaps_ms"]), record["ending"]) == (
        9,
        3,
        2,
        "length",
    )
    assert "secret" not in report.text


def test_one_requests_record_says_what_held_it_up(tiny_model):
    with serving(tiny_model, max_blocks=8) as server:

        def records_of(name, **fields):
            body = {"prompt": "Hello", "max_tokens": 100, "ignore_eos": True} | fields
            server.call("POST", "/v1/completions", body, headers={"X-Request-Id": name})
            report = server.call("GET", f"/admin/records?request={name}", token=ADMIN_TOKEN).json
            assert report["steps"] == []
            return report["requests"]

        server.set_knobs("?lease=trial&leaseSeconds=600", maxNumSeqs=3)
        crowded = records_of("crowded", n=2)
        server.set_knobs(maxNumSeqs=3)
        (alone,) = records_of("alone")
        assert [each["lease"] for each in (*crowded, alone)] == ["trial", "trial", None]
        assert sum(each["preemptions"] for each in crowded) == server.metric("vllm:num_preemptions_total") > 0
        assert (alone["preemptions"], 0 <= alone["queued"] < alone["first_token"]) == (0, True)
        assert server.call("GET", "/admin/model", token=ADMIN_TOKEN).json == {"commit": None}


def test_every_series_is_there_from_the_start_and_then_counts(tiny_model):
    name = 'a "quoted"\nname'
    with serving(tiny_model, max_blocks=8, preemption=Preemption.SWAP, served_model_names=(name,)) as server:
        series = [*GAUGES, *(f"{each}_total" for each in COUNTERS), *(f"{each}_count" for each in HISTOGRAMS)]
        assert [server.metric(f"vllm:{each}") for each in series] == [0] * len(series)
        assert {sample.labels["model_name"] for sample in server.samples()} == {name}
        assert server.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="8") == 1

        server.complete(prompt=[[5] * 40, [6] * 40], max_tokens=40, ignore_eos=True)
        server.complete(prompt=[6] * 40, max_tokens=1)
        server.set_knobs(chunkSize=99)
        assert [server.metric(f"vllm:{each}_total") for each in COUNTERS] == [120, 81, 3, 1, 120, 32]
        assert [server.metric(f"vllm:{each}_count") for each in HISTOGRAMS[:4]] == [3, 78, 3, 3]
        assert server.metric("setpoint_preemptions_total", kind="swap") == 1
        assert server.metric("setpoint_knob", knob="chunkSize") == 99


def test_an_engine_can_start_closed_to_all_but_gateways(tiny_model):
    with serving(tiny_model, gateway_only=True) as server:
        assert [server.complete().status, server.call("GET", "/health").status] == [401, 200]
        assert server.call("PUT", "/admin/access", {"gatewayOnly": False}).status == 401
        assert server.call("PUT", "/admin/access", {"gatewayOnly": 0}, token=ADMIN_TOKEN).status == 400
        assert server.call("PUT", "/admin/access", {"gatewayOnly": False}, token=ADMIN_TOKEN).status == 200
        assert server.complete().status == 200
        assert server.call("GET", "/admin/usage?request=unknown", token=ADMIN_TOKEN).status == 404
