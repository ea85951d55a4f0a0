"""The search, the worlds and the rule, on costs that are known."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_tuner.deciding.promotion import compare
from setpoint_tuner.deciding.search import Problem, out_of_reach, search, trust_region
from setpoint_tuner.forecast import Check, Range
from setpoint_tuner.mixes import MIXES, SyntheticMix, between
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import load_profile
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import FinishedTrial, Result
from setpoint_tuner.twin.calibration import Calibration, Slice
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.explaining import gain_over_spec
from setpoint_tuner.twin.fitting import fit
from setpoint_tuner.twin.traffic import Traffic
from setpoint_tuner.twin.worlds import Speed, Twin, World
from setpoint_tuner.workload import Arrival, Workload
from testkit.simulation.plant import Plant

H100 = load_profile("llama2-70b-8xh100")
COST = CostModel(0.05, 1e-4, decode=2e-4)
TRAFFIC = SyntheticMix(between(400, 600), between(20, 60)).draw(300)


def config_of(blocks):
    return SchedulerConfig(MemoryPlan(blocks, 0, 0, 0, 1, 16), 4096, prefix_caching=False)


def world_of(config, cost, workload, slo):
    return World(config, cost, Traffic.of(workload), slo)


def best_from(start, worlds, policy, load=0):
    return search(Problem(worlds, policy, start, trust_region(start, policy, []), load=load), seed=0)


def test_a_search_keeps_to_its_bounds_and_to_every_target():
    slo = Slo(95, {Target.FIRST_TOKEN: 2, Target.INTER_TOKEN: 0.1})
    policy = Policy(slo=slo, lowest={Knob.CHUNK: 300}, highest={Knob.CHUNK: 300, Knob.SEQUENCES: 30})
    world, start = (
        world_of(H100.config, H100.cost, MIXES["rag"].draw(400, rate=0.5), slo),
        Knobs(8, 8192, 300),
    )
    found = best_from(start, [world], policy)
    assert found.chunk_size == 300 and found.max_num_seqs <= 30
    assert world.capacity(found) > 2 * world.capacity(start) > 0
    assert world.replayer.replay(found, slo, load=0.97 * world.capacity(found)).meets(slo)


def test_the_more_a_machine_drifts_the_further_it_stays_from_the_cliff():
    policy = Policy(slo=Slo(95, {Target.INTER_TOKEN: 0.12}))
    closed = Traffic.of(Workload(TRAFFIC.requests, clients=48))
    twins = (Twin(config_of(40_000), [COST], Speed(1, drift), closed) for drift in (0, 0.15))
    steady, drifting = (best_from(Knobs(), each.worlds(5, policy.slo, 0), policy) for each in twins)
    assert 500 <= steady.max_num_batched_tokens <= 620 and drifting.max_num_batched_tokens < 448


def test_when_memory_is_the_bottleneck_it_is_raised_and_otherwise_it_is_left_alone():
    closed, start = Workload(TRAFFIC.requests[:100], clients=32), Knobs(8, 2048, 2048, 0.3)
    tight, roomy = (
        best_from(start, [world_of(config_of(n), COST, closed, Slo())], Policy()) for n in (600, 60_000)
    )
    assert tight.gpu_memory_utilization > 0.8 and (roomy.max_num_seqs, roomy.gpu_memory_utilization) == (
        32,
        0.3,
    )


def test_capacity_is_not_bought_by_serving_todays_load_worse():
    slo, start = Slo(95, {Target.INTER_TOKEN: 0.065}), Knobs(256, 2048, 2048)
    world = world_of(config_of(40_000), COST, TRAFFIC, slo)
    light, heavy = (best_from(start, [world], Policy(slo=slo), load) for load in (40, 400))
    assert world.capacity(light) > 40 and not world.at(light, 400).keeps_up
    assert world.at(heavy, 400).keeps_up


def test_the_search_is_optunas_own_with_a_score_that_does_not_depend_on_the_others(monkeypatch):
    import optuna

    studies, create = [], optuna.create_study
    monkeypatch.setattr(optuna, "create_study", lambda **how: studies.append(create(**how)) or studies[-1])
    policy = Policy(slo=Slo(95, {Target.FIRST_TOKEN: 2, Target.INTER_TOKEN: 0.12}))
    worlds = Twin(config_of(40_000), [COST], Speed(), Traffic.of(TRAFFIC)).worlds(3, policy.slo, 0)
    problem = Problem(worlds, policy, Knobs(4), trust_region(Knobs(4), policy, []))
    found, (study,) = search(problem, seed=0, settings=40), studies
    assert study.best_value == problem.score(problem.knobs_at(study.best_params))
    assert problem.score(found) > study.best_value - 0.01
    assert study.best_value > study.trials[0].value + math.log(1.2)
    assert optuna.trial.TrialState.PRUNED in [each.state for each in study.trials]


def test_only_a_target_that_a_lone_request_misses_is_out_of_reach():
    slo = Slo(95, {Target.FIRST_TOKEN: 0.5, Target.INTER_TOKEN: 0.02})
    world = world_of(H100.config, H100.cost, MIXES["rag"].draw(50), slo)
    assert out_of_reach(world, Policy(), Knobs(1, 8, 8)) == [Target.INTER_TOKEN]


def test_the_region_shrinks_when_trials_fail():
    def most_sequences(*results):
        common = {"number": 1, "knobs": Knobs(), "against": Knobs(), "started": 0, "ended": 0, "reason": ""}
        lessons = [FinishedTrial(result=each, **common) for each in results]
        return round(trust_region(Knobs(max_num_seqs=8), Policy(), lessons)[Knob.SEQUENCES][1])

    assert [most_sequences(*each) for each in ([], [Result.PROMOTED], [Result.ROLLED_BACK])] == [64, 64, 23]


def test_a_range_holds_one_more_world_as_often_as_it_says():
    draws = np.random.default_rng(0).normal(100, 10, (2000, 13))
    ranges = ((Range.of(worlds), other) for *worlds, other in draws.tolist())
    assert 0.93 < np.mean([each.low <= other <= each.high for each, other in ranges]) < 0.97


def test_worlds_are_as_wide_as_the_twins_scored_errors():
    slices = [Slice("", at, 1, 0) for at in range(60)]
    checks = [Check(time=0, target=Target.LATENCY, predicted=1, measured=1, slowness=s) for s in (1.15, 0.87)]
    assert Speed.of(slices).drift < 0.02 and Speed.of(slices, checks).drift == pytest.approx(0.2, rel=0.1)


def test_a_gain_in_one_world_alone_does_not_pass_if_the_others_lose():
    closed, slo = Workload(TRAFFIC.requests[:100], clients=48), Slo(95, {Target.INTER_TOKEN: 0.12})
    fast, slow = (world_of(config_of(40_000), COST.slowed(times), closed, slo) for times in (0.9, 1.1))
    cautious, bold = Knobs(64, 448, 448), Knobs(64, 640, 640)
    assert compare([fast] * 4, cautious, bold).passes
    assert not compare([fast] * 3 + [slow], cautious, bold).passes
    assert not compare([fast] * 4, cautious, cautious).passes


def test_a_step_back_from_a_cliff_passes_though_it_costs_a_little_in_most_worlds():
    closed, slo = Workload(TRAFFIC.requests[:100], clients=48), Slo(95, {Target.INTER_TOKEN: 0.12})
    fast, slow = (world_of(config_of(40_000), COST.slowed(times), closed, slo) for times in (0.9, 1.1))
    cautious, bold = Knobs(64, 448, 448), Knobs(64, 640, 640)
    assert (
        fast.capacity(bold) > fast.capacity(cautious) and slow.capacity(cautious) > slow.capacity(bold) == 0
    )
    assert compare([fast] * 3 + [slow], bold, cautious).passes
    assert not compare([fast] * 4, bold, cautious).passes


def test_a_capacity_near_zero_is_none_and_gives_no_ratio():
    policy = Policy(slo=Slo(95, {Target.FIRST_TOKEN: 0.2}), given={Knob.SEQUENCES: 1})
    world = world_of(config_of(40_000), COST, TRAFFIC, policy.slo)
    comparison = compare([world], policy.start, Knobs())
    gain = gain_over_spec([world], policy, Knobs(), load=10, replicas=1, now=0)
    assert world.capacity(policy.start) == 0 < world.worth(policy.start)
    assert comparison.passes and comparison.from_none
    assert gain.capacity is gain.replicas_saved is None and "the spec's knobs give none" in str(gain)


def test_gains_are_counted_in_whole_replicas_and_money():
    policy = Policy(given={Knob.SEQUENCES: 4}, hourly_price=2)
    world = world_of(config_of(40_000), COST, TRAFFIC.at_rate(5), Slo())
    before, after = (math.ceil(3 * 200 / world.capacity(each)) for each in (policy.start, Knobs()))
    gain = gain_over_spec([world], policy, Knobs(), load=200, replicas=3, now=0)
    assert (gain.replicas_saved.mean, gain.saved_per_month.mean) == (before - after, (before - after) * 1460)
    assert before > after


def test_few_requests_give_resamples_that_vary_more():
    def spread(requests):
        traffic = Traffic.of(MIXES["chat"].draw(requests, rate=3))
        resamples = [traffic.resampled(np.random.default_rng(seed), 2400) for seed in range(12)]
        totals = [each.output_tokens for each in resamples]
        return max(totals) / min(totals) - 1

    assert spread(20) > 3 * spread(1200)


def test_bursts_that_come_like_clockwork_are_steady_traffic():
    assert Traffic.of(Workload([Arrival(2 * (index // 6), 8, 8) for index in range(600)])).burstiness < 1


def test_drift_is_what_neighbouring_slices_share():
    rng = random.Random(0)
    jittery = [Slice("", at, rng.lognormvariate(0, 0.1), 0) for at in range(120)]
    drifting = [replace(each, slowness=1 + 0.14 * math.sin(each.start / 8)) for each in jittery]
    assert Speed.of(jittery).drift < 0.04 and 0.06 < Speed.of(drifting).drift < 0.12


def test_a_change_of_speed_does_not_pass_for_a_cost():
    plant, calibration = Plant(Policy(), rate=2, prompts=(20, 400), clock=COST), Calibration()
    for slowness, rate in ((1, 2), (1.5, 8)):
        plant.slowness, plant.rate = lambda *_, slowness=slowness: slowness, rate
        for _ in range(6):
            plant.advance(10)
            calibration.observe(plant.observe().replicas)
    measured = calibration.measurements(plant.observe().replicas)
    assert measured.slices[-1].slowness == pytest.approx(1.5, rel=0.03)
    assert fit(measured.timings).seconds(500, 40, 40, 0, 0) == pytest.approx(
        COST.seconds(500, 40, 40, 0, 0), rel=0.04
    )


def test_where_any_prompt_beside_a_stream_breaks_the_gaps_it_serves_one_request_at_a_time():
    cost, slo = CostModel(0.035, 5e-4, prefill_step=0.03), Slo(95, {Target.INTER_TOKEN: 0.057})
    closed = Workload(SyntheticMix(between(300, 600), between(8, 24)).draw(100).requests, clients=6)
    found = best_from(
        Knobs(128, 2048, 2048), [world_of(config_of(40_000), cost, closed, slo)], Policy(slo=slo)
    )
    assert found.max_num_seqs == 1
