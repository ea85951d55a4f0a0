"""The plugin and the twin, against the scheduler in the makers' own wheel."""

from itertools import pairwise, product

import numpy as np
import pytest

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.fitting import Timings, fit
from setpoint_tuner.twin.replay import Replayer
from testkit.engines.checkpoints import write_checkpoint
from tests.plugins.cases import (
    COST,
    PIPELINED,
    SEEDS,
    TWIN_CASES,
    arrive,
    call,
    case,
    drive,
    knobs,
    random_case,
    report_of,
    twin_case,
    twin_workload,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]
MODES = pytest.mark.parametrize("ahead", [False, True], ids=["sync", "async"])
TWIN_SEED = 0


def crowd(count, moment=0, **details):
    return [arrive(moment, f"crowd{index}", 300, 200, **details) for index in range(count)]


def as_tenant(name, priority=1):
    return {"x-setpoint-tenant": name, "x-setpoint-priority": str(priority)}


def scripted():
    patch = {"method": "PATCH", "path": "/admin/knobs"}
    return {
        "lease": [
            *crowd(8),
            call(0.5, **patch, body={"maxNumSeqs": 4}, query={"lease": "trial-1", "leaseSeconds": "1"}),
        ],
        "refusals": [
            call(0, **patch, body=body)
            for body in ({"maxNumSeqs": 257}, {"gpuMemoryUtilization": 0.5}, {"chunkSize": 0}, [])
        ],
        "tenants": [
            arrive(index, f"{index}", 200, 2, headers=as_tenant(name), text="the same")
            for index, name in enumerate("aab")
        ],
        "displace": [
            *crowd(2, headers=as_tenant("a")),
            arrive(0.5, "urgent", 20, 2, headers=as_tenant("b", 0)),
        ],
        "hang-up": [
            *crowd(3),
            call(0.5, "GET", "/ready"),
            call(0.5, "GET", "/admin/usage", query={"request": "crowd0"}),
            *([0.6, "abort", {"name": name}] for name in ("crowd0", "crowd2")),
            *(
                call(0.7, "GET", "/admin/usage", query={"request": name})
                for name in ("crowd0", "crowd2", "x")
            ),
        ],
        "fault": [*crowd(4), [0.5, "break_recorder", {}]],
    }


@pytest.fixture(scope="module")
def cases():
    cases = {}
    for ahead in (False, True):
        cases |= {f"{name} {ahead}": twin_case(name, TWIN_SEED, ahead) for name in TWIN_CASES}
        cases |= {f"random {seed} {ahead}": random_case(seed, ahead) for seed in SEEDS}
        cases |= {
            f"{name} {ahead}": case(events, knobs(2, 2048, 512), ahead=ahead)
            for name, events in scripted().items()
        }
        cases[f"unknown {ahead}"] = case(crowd(8), knobs(3, 100, 40), ahead=ahead, version="1.0.0")
        cases[f"connector {ahead}"] = cases[f"displace {ahead}"] | {"connector": True}
        third = arrive(0.5, "third", 20, 2, adapter=3, headers=as_tenant("b", 0))
        two = [arrive(0, f"{each}", 300, 200, adapter=each, headers=as_tenant("a")) for each in (1, 2)]
        cases[f"adapters {ahead}"] = case([*two, third], knobs(8, 2048, 512), ahead=ahead, most_adapters=2)
    return cases


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    return drive(cases, write_checkpoint(folder / "model", max_position_embeddings=16384), folder)


@MODES
@pytest.mark.parametrize("name", TWIN_CASES)
def test_the_twin_predicts_first_tokens_and_preemptions(results, name, ahead):
    real, report = results[f"{name} {ahead}"], report_of(results[f"{name} {ahead}"])
    replayer = Replayer(report.config, COST, twin_workload(name, TWIN_SEED))
    twins = [replayer.once(report.knobs, Slo(percentile)) for percentile in (50, 95)]

    waits = [times[0] - real["arrivals"][key] for key, times in real["token_times"].items()]
    preemptions = sum(step["preemptions"] for step in real["steps"])
    predicted, measured = [each.seconds[Target.FIRST_TOKEN] for each in twins], np.percentile(waits, [50, 95])
    print(f"p50 and p95: {predicted} for {measured}; preemptions: {twins[0].preemptions} for {preemptions}")
    assert predicted == pytest.approx(measured, rel=0.1)
    assert twins[0].preemptions == pytest.approx(preemptions, rel=0.1)
    assert name == "windows" or (preemptions > 20) == (name == "tight KV")


@MODES
@pytest.mark.parametrize("name", PIPELINED)
def test_in_a_pipeline_the_twin_predicts_gaps_from_the_recorded_steps(results, name, ahead):
    real, report = results[f"{name} {ahead}"], report_of(results[f"{name} {ahead}"])
    steps = [each["seconds"] for each in real["steps"] if each["grants"]][-len(report.steps) :]
    assert [each.seconds for each in report.steps] == pytest.approx(steps)
    replayer = Replayer(report.config, fit(Timings(report.steps)), twin_workload(name, TWIN_SEED))
    gaps = np.concatenate([np.diff(times) for times in real["token_times"].values()])
    predicted = [replayer.once(report.knobs, Slo(each)).seconds[Target.INTER_TOKEN] for each in (50, 95)]
    print(f"gaps at p50 and p95: {predicted} for {np.percentile(gaps, [50, 95])}")
    assert predicted == pytest.approx(np.percentile(gaps, [50, 95]), rel=0.1)


@pytest.mark.parametrize(("seed", "ahead"), list(product(SEEDS, [False, True])))
def test_no_order_of_knobs_crashes_or_starves_it_and_each_is_obeyed(cases, results, seed, ahead):
    events, real = cases[f"random {seed} {ahead}"]["events"], results[f"random {seed} {ahead}"]
    aborted = {details["name"] for _, kind, details in events if kind == "abort"}
    for asked in (details for _, kind, details in events if kind == "arrive"):
        assert asked["name"] in aborted or len(real["token_times"][asked["name"]]) == asked["output"]
    assert {status for status, _ in real["answers"]} == {200}

    changes = [(0, knobs(64, 2048, 512))] + [(at, each["body"]) for at, _, each in events if "body" in each]
    unserved = dict.fromkeys(real["token_times"], 0)
    for before, step in pairwise(real["steps"]):
        sequences, budget, chunk = next(each for at, each in reversed(changes) if at <= step["at"]).values()
        assert sum(step["grants"].values()) <= max(budget, len(before["running"]))
        assert len(step["running"]) <= sequences or set(step["running"]) <= set(before["running"])
        assert len(step["running"]) == 1 or max(step["grants"].values(), default=0) <= chunk
        for name, is_stream in step["running"].items():
            unserved[name] = 0 if name in step["grants"] or not is_stream else unserved[name] + 1
            assert unserved[name] <= 3, f"{name} is starved at {step['at']}"


@pytest.mark.parametrize(("seed", "ahead"), list(product(SEEDS, [False, True])))
def test_the_records_say_what_happened(results, seed, ahead):
    real = results[f"random {seed} {ahead}"]
    report = report_of(real)
    assert sorted(each.trace_id for each in report.requests) == sorted(real["token_times"])
    for record in report.requests:
        times, arrival = real["token_times"][record.trace_id], real["arrivals"][record.trace_id]
        assert record.output_tokens == len(times)
        assert record.first_token == (pytest.approx(times[0] - arrival, abs=1e-5) if times else None)
        assert record.gaps_ms == pytest.approx([1000 * (b - a) for a, b in pairwise(times)], abs=0.51)
        first_step = next((step["at"] for step in real["steps"] if record.trace_id in step["grants"]), None)
        assert record.queued == (
            None if first_step is None else pytest.approx(first_step - arrival, abs=1e-3)
        )
    assert sum(each.preemptions for each in report.requests) == sum(
        step["preemptions"] for step in real["steps"]
    )
    steps = [step for step in real["steps"] if step["grants"] or step["preemptions"]][-len(report.steps) :]
    assert [each.seconds for each in report.steps] == pytest.approx([each["seconds"] for each in steps])
    assert [(each.prefill_tokens + each.decodes, each.preemptions) for each in report.steps] == [
        (sum(each["grants"].values()), each["preemptions"]) for each in steps
    ]


@MODES
def test_a_lease_ends_with_no_one_to_end_it(results, ahead):
    real = results[f"lease {ahead}"]
    assert max(len(step["running"]) for step in real["steps"] if step["at"] < 1.5) == 4
    assert max(len(step["running"]) for step in real["steps"] if step["at"] > 5) == 2
    report = report_of(real)
    assert (report.knobs.max_num_seqs, report.lease, report.revision) == (2, None, 2)
    assert {each.lease for each in report.requests} == {"trial-1"}


def test_a_knob_past_the_capacity_or_fixed_at_start_is_refused_by_name(results):
    *refusals, _ = results["refusals False"]["answers"]
    starts = [(status, answer["error"]["message"].split()[0]) for status, answer in refusals]
    assert starts == [(400, "maxNumSeqs"), (400, "gpuMemoryUtilization"), (400, "chunkSize"), (400, "the")]


def test_tenants_share_no_prefix(results):
    assert [each.cached_tokens for each in report_of(results["tenants False"]).requests] == [0, 192, 0]


@MODES
def test_memory_is_blamed_only_where_an_allocation_failed(results, ahead):
    def is_blamed(name):
        return any(Knob.MEMORY in step.held_by for step in report_of(results[f"{name} {ahead}"]).steps)

    assert is_blamed("tight KV") and not is_blamed("adapters") and not is_blamed("displace")
    assert not any(step["preemptions"] for step in results[f"adapters {ahead}"]["steps"])


@MODES
@pytest.mark.parametrize("name", ["displace", "connector"])
def test_a_better_priority_takes_a_place_in_a_full_batch(results, name, ahead):
    real = results[f"{name} {ahead}"]
    assert real["token_times"]["urgent"][0] < 0.6
    assert sum(step["preemptions"] for step in real["steps"]) == 1
    assert [len(real["token_times"][name]) for name in ("crowd0", "crowd1")] == [200, 200]


@MODES
def test_load_and_the_usage_of_a_hang_up(results, ahead):
    real = results[f"hang-up {ahead}"]
    (_, load), (too_soon, _), (_, started), (_, waited), (unknown, _), _ = real["answers"]
    assert [each[:5] for each in load["requests"]] == [
        ["crowd0", 0, 1, True, 0],
        ["crowd1", 0, 1, True, 0],
        ["crowd2", 0, 1, False, 300],
    ]
    assert list(started.values()) == [300, 0, len(real["token_times"]["crowd0"])]
    assert (too_soon, list(waited.values()), unknown) == (409, [0, 0, 0], 404)


@MODES
def test_an_unknown_vllm_serves_at_the_promoted_knobs(results, ahead):
    real = results[f"unknown {ahead}"]
    assert "vLLM 1.0.0 isn't one that the plugin knows" in real["why_not_tunable"]
    assert {len(times) for times in real["token_times"].values()} == {200}
    busy = [step for step in real["steps"] if len(step["running"]) > 1]
    assert max(len(step["running"]) for step in busy) == 3
    assert max(sum(step["grants"].values()) for step in busy) == 100
    assert max(tokens for step in busy for tokens in step["grants"].values()) == 40


@MODES
def test_a_fault_in_the_plugin_turns_tuning_off_and_loses_no_request(results, ahead):
    real = results[f"fault {ahead}"]
    assert {len(times) for times in real["token_times"].values()} == {200}
    ((status, answer),) = real["answers"]
    assert status == 501 and "TypeError" in answer["why"]
