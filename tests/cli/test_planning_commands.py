"""profile, export, plan, bench and report, as a user runs them."""

import asyncio
import json
import re
import subprocess

import pytest
from aiohttp import web

from setpoint_engine.core.knobs import Knob
from setpoint_operator.local.store import Saved, Store
from setpoint_operator.status import Status
from setpoint_tuner.load.client import Client
from setpoint_tuner.load.run import send_all, summarise
from setpoint_tuner.mixes import MIXES
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import load_profile
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import Phase
from setpoint_tuner.traces import read_trace
from setpoint_tuner.workload import Arrival, Workload
from testkit.engines.gateways import fake_server
from testkit.engines.serving import serving
from testkit.manifests import write_manifest
from testkit.processes import ADMIN_TOKEN, SETPOINT, free_port
from testkit.simulation.plant import Plant


def setpoint(*arguments, code=0):
    result = subprocess.run([*SETPOINT, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
    return result.stdout + result.stderr * bool(code)


def write_trace(path, workload, extra=""):
    rows = (f"{each.arrival},{each.prompt_tokens},{each.output_tokens}\n" for each in workload.requests)
    path.write_text("Timestamp,Request tokens,Response tokens\n" + "".join(rows) + extra)
    return path


def test_a_plan_gives_knobs_replicas_and_cost_within_the_bounds(tmp_path):
    fields = {"engine": {"maxNumSeqs": 4}, "tuning": {"bounds": {"maxNumSeqs": {"max": 48}}}}
    manifest = write_manifest(
        tmp_path / "m.yaml", model="meta-llama/Llama-2-70b-chat-hf", slo={"timeToFirstToken": "2s"}, **fields
    )
    trace = write_trace(tmp_path / "t.csv", MIXES["chat"].draw(300, rate=30), "1,999999,5\n2,0,5\n")
    command = (
        "plan",
        manifest,
        "--trace",
        trace,
        "--profile",
        "llama2-70b-8xh100",
        "--settings=14",
        "--price=36",
    )
    plan = json.loads(setpoint(*command, "--json"))
    start, best = plan["start"], plan["best"]
    assert (plan["requests"], plan["skipped"], plan["simulated"], start["knobs"]["maxNumSeqs"]) == (
        300,
        2,
        True,
        4,
    )
    assert best["knobs"]["maxNumSeqs"] <= 48 and best["tokensPerSecond"] > 3 * start["tokensPerSecond"] > 0
    assert 0 <= best["replicas"] - plan["peakTokensPerSecond"] / best["tokensPerSecond"] < 1
    assert best["costPerMillionTokens"] == pytest.approx(10_000 / best["tokensPerSecond"], rel=0.01)
    text = setpoint(*command)
    assert text.startswith("Simulated") and f"  replicas: {best['replicas']}" in text


@pytest.mark.slow
def test_traffic_is_sent_exported_and_planned_for_on_a_measured_profile(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SETPOINT_ADMIN_TOKEN", ADMIN_TOKEN)
    sent, exported, profile = (
        Workload([Arrival(i / 50, 20 + i, 3 + i) for i in range(12)]),
        tmp_path / "e",
        tmp_path / "p",
    )
    with serving(tiny_model) as engine:
        summary = json.loads(
            setpoint("bench", f"{engine.url}/v1", "--trace", write_trace(tmp_path / "t", sent), "--json")
        )
        assert (summary["requests"], summary["failed"], summary["outputTokens"]) == (
            12,
            0,
            sent.output_tokens,
        )
        setpoint("export", engine.url, "-o", exported)
        setpoint("export", engine.url, "-o", as_csv := tmp_path / "e.csv")
        assert "3 requests in" in setpoint(
            "bench", engine.url, "--concurrency=2", "--requests=3", "--prompts=chat"
        )
    lengths = sorted((each.prompt_tokens, each.output_tokens) for each in read_trace(exported).requests)
    assert lengths[1:] == [
        (each.prompt_tokens, each.output_tokens) for each in sent.requests
    ]  # after the warm-up
    assert as_csv.read_text().startswith("timestamp,prompt_tokens,output_tokens,cached_tokens\n")
    assert sorted((each.prompt_tokens, each.output_tokens) for each in read_trace(as_csv).requests) == lengths

    setpoint("profile", tiny_model, "-o", profile, "--seconds=1", "--max-model-len=512")
    measured = load_profile(profile)
    assert (measured.measured, measured.on_cpu, measured.config.max_model_len) == (True, True, 512)
    manifest = write_manifest(tmp_path / "m.yaml", model=tiny_model, slo={"interTokenLatency": "0.001ms"})
    plan = json.loads(
        setpoint("plan", manifest, "--trace", exported, "--profile", profile, "--settings=10", "--json")
    )
    assert (plan["simulated"], plan["outOfReach"]) == (False, ["interTokenLatency"])


async def test_bench_counts_every_kind_of_failure_and_turns_to_text(session):
    async def handle(request):
        body = await request.json()
        if not isinstance(body["prompt"], str):
            return web.json_response({"error": {"message": "text only"}}, status=400)
        if body["max_tokens"] == 3:
            return web.Response(status=503)
        ending = {4: "", 5: 'data: {"error": {"message": "boom"}}\n\n'}.get(
            body["max_tokens"], "data: [DONE]\n\n"
        )
        return web.Response(text='data: {"choices": [{"text": "x"}]}\n\n' + ending)

    async with fake_server(handle) as url:
        client = await Client(session, url, "m").adapted()
        summary = summarise(
            await send_all(client, Workload([Arrival(0, 5, n) for n in (1, 1, 1, 1, 3, 4, 5)], 2))
        )
    assert summary.failures == {"HTTP 503": 1, "the stream was cut short": 1, "stream error": 1}
    latency = summary.percentiles[Target.LATENCY]
    assert (client.style, summary.output_tokens, latency["p95"]) == ("text", 4, None) and latency["p50"] > 0


async def test_bench_takes_no_opening_or_closing_chunk_for_a_token(session):
    async def handle(request):
        if "chat" not in request.path or "ignore_eos" in await request.json():
            return web.Response(status=400)
        deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "hm"}, {"content": "x"}]
        choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
        return web.Response(text="".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in choices))

    async with fake_server(handle) as url:
        (sample,) = await send_all(await Client(session, url, "m").adapted(), Workload([Arrival(0, 5, 9)]))
    assert (sample.error, sample.output_tokens, len(sample.stamps)) == (None, 2, 2)


async def test_bench_passes_or_fails_on_an_slo_and_sweeps():
    async def handle(request):
        if request.method == "GET" or (await request.json())["model"] == "overloaded":
            return web.Response(status=503)
        return web.Response(text='data: {"choices": [{"text": "x", "finish_reason": "stop"}]}\n\n')

    async with fake_server(handle) as url:

        async def bench(*flags, code=0):
            return await asyncio.to_thread(setpoint, "bench", url, "--requests=3", *flags, code=code)

        text = await bench("--model=m", "--latency=1h", "--percentile=99")
        assert "The SLO is met: p99 latency" in text and "3 of 3 answers were shorter" in text
        text = await bench("--model=m", "--latency=1h", "--time-to-first-token=0.0001ms", code=1)
        assert "The SLO is missed" in text
        found = json.loads(await bench("--model=m", "--sweep", "--rate=100", "--latency=1h", "--json"))
        assert found["requestsPerSecond"] == found["tokensPerSecond"] == 409_600
        assert found["missedAt"] is None and "may be higher" in found["warnings"][0]
        text = await bench("--model=overloaded", "--sweep", "--rate=3200", "--latency=1h", code=1)
        assert "The SLO held at no rate, down to 100 requests/s" in text


def test_wrong_input_gets_one_line(tmp_path):
    assert "didn't answer a first request" in setpoint("bench", f"127.0.0.1:{free_port()}", code=2)
    assert "--rate must be a number above 0" in setpoint("bench", "127.0.0.1:1", "--rate=nan", code=2)
    assert "--latency must be a duration" in setpoint("bench", "127.0.0.1:1", "--latency=8", code=2)
    assert "need --latency" in setpoint("bench", "127.0.0.1:1", "--sweep", code=2)
    assert "can't be written" in setpoint("profile", "m", "-o", tmp_path / "no/p.json", code=2)
    assert "is not a folder" in setpoint("profile", "/no/model", "-o", tmp_path / "p.json", code=2)


@pytest.mark.slow
def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr("setpoint_tuner.twin.worlds.WORLD_REQUESTS", 120)
    plant = Plant(Policy(slo=Slo(95, {Target.LATENCY: 6}), given={Knob.SEQUENCES: 2}), rate=1.2)
    state = plant.run(900, until=lambda state: state.phase is Phase.SETTLED)
    spec = {"model": "<script>x</script>", "slo": {"latency": "6s"}, "engine": {"maxNumSeqs": 2}}
    (tmp_path / "chat").mkdir()
    Store(tmp_path).save(Saved("chat", 1, spec, Status(tuning=state)))
    setpoint("report", "--state-dir", tmp_path, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;x" in page and not re.search(r"<script|src=|href=|url\(", page)
    assert page.count("<svg") == 7 and "SLO 6s" in page and "Capacity lost" in page and "Promoted" in page
    assert "times the capacity of the spec" in page
    assert "times the capacity of the spec's knobs" in " ".join(
        setpoint("status", "--state-dir", tmp_path).split()
    )


def test_a_profile_of_another_model_is_refused_unless_it_is_said_to_stand_in(tmp_path):
    manifest = write_manifest(tmp_path / "m.yaml", model="Qwen/Qwen3-32B")
    trace = write_trace(tmp_path / "t.csv", MIXES["chat"].draw(50, rate=3), "1,99999,5\n")
    command = "plan", manifest, "--trace", trace, "--profile", "llama2-70b-8xh100", "--settings=10"
    assert "the profile is of Llama 2 70B" in setpoint(*command, code=2)
    shown = setpoint(*command, "--stands-in")
    assert "stands in for Qwen/Qwen3-32B" in shown and re.search(r"skipped rows hold [89]\d% of", shown)
