"""The search, the worlds and the rule, on costs that are known."""

import math
import random
from dataclasses import replace

import pytest

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_tuner.deciding.promotion import compare
from setpoint_tuner.deciding.search import SETTINGS, Problem, out_of_reach, search, trust_region
from setpoint_tuner.forecast import Figures, Prediction
from setpoint_tuner.mixes import MIXES, SyntheticMix, between
from setpoint_tuner.offline.profiles import load_profile
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import FinishedTrial, Goal, Result
from setpoint_tuner.twin.calibration import Calibration, Slice
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.explaining import gain_over_spec
from setpoint_tuner.twin.fitting import fit
from setpoint_tuner.twin.worlds import Speed, World, draw
from setpoint_tuner.workload import Arrival, Workload
from simulation.plant import Plant

H100 = load_profile("llama2-70b-8xh100")
COST = CostModel(0.05, 1e-4, decode=2e-4)
TRAFFIC = SyntheticMix(between(400, 600), between(20, 60)).draw(300)


def config_of(blocks):
    return SchedulerConfig(MemoryPlan(blocks, 0, 0, 0, 1, 16), 4096, prefix_caching=False)


def best_from(start, worlds, policy, settings=SETTINGS):
    return search(Problem(worlds, policy, start, trust_region(start, policy, [])), seed=0, settings=settings)


def test_a_search_keeps_to_its_bounds_and_to_every_target():
    slo = Slo(95, {Target.FIRST_TOKEN: 2, Target.INTER_TOKEN: 0.1})
    policy = Policy(slo=slo, lowest={Knob.CHUNK: 300}, highest={Knob.CHUNK: 300, Knob.SEQUENCES: 30})
    world, start = World(H100.config, H100.cost, MIXES["rag"].draw(400, rate=0.5), slo), Knobs(8, 8192, 300)
    found = best_from(start, [world], policy)
    assert found.chunk_size == 300 and found.max_num_seqs <= 30
    assert world.capacity(found) > 2 * world.capacity(start) > 0
    assert world.replayer.replay(found, slo, load=0.97 * world.capacity(found)).meets(slo)


def test_the_more_a_machine_drifts_the_further_it_stays_from_the_cliff():
    policy = Policy(slo=Slo(95, {Target.INTER_TOKEN: 0.12}))
    closed = Workload(TRAFFIC.requests, clients=48)
    steady, drifting = (
        best_from(
            Knobs(), draw(config_of(40_000), [COST] * 2, Speed(1, drift), closed, policy.slo, 0), policy
        )
        for drift in (0, 0.15)
    )
    assert 500 <= steady.max_num_batched_tokens <= 620 and drifting.max_num_batched_tokens < 400


def test_when_memory_is_the_bottleneck_it_is_raised_and_otherwise_it_is_given_back():
    closed, start = Workload(TRAFFIC.requests[:100], clients=32), Knobs(8, 2048, 2048, 0.3)
    tight, roomy = (
        best_from(start, [World(config_of(n), COST, closed, Slo())], Policy()) for n in (600, 60_000)
    )
    assert tight.gpu_memory_utilization > 0.8 and roomy == Knobs(32, 2048, 2048, 0.25)


def test_capacity_is_not_bought_by_serving_todays_load_worse():
    slo, start = Slo(95, {Target.INTER_TOKEN: 0.065}), Knobs(256, 2048, 2048)
    light, heavy = (World(config_of(40_000), COST, TRAFFIC.at_rate(rate), slo) for rate in (1, 10))
    assert best_from(start, [light], Policy(slo=slo), 8).max_num_batched_tokens < 150
    assert heavy.replayer.replay(best_from(start, [heavy], Policy(slo=slo), 8), slo).keeps_up


def test_only_a_target_that_a_lone_request_misses_is_out_of_reach():
    slo = Slo(95, {Target.FIRST_TOKEN: 0.5, Target.INTER_TOKEN: 0.02})
    world = World(H100.config, H100.cost, MIXES["rag"].draw(50), slo)
    assert out_of_reach(world, Policy(), Knobs(1, 8, 8)) == [Target.INTER_TOKEN]


def test_the_region_grows_while_predictions_hold_and_shrinks_when_trials_fail():
    def most_sequences(*history):
        prediction = Prediction(gain=2, capacity=1, at_this_load=Figures.of(1, {}))
        common = {"knobs": Knobs(), "against": Knobs(), "goal": Goal.CAPACITY, "prediction": prediction}
        lessons = [
            FinishedTrial(number=1, started=0, ended=0, result=result, reason="", gain=gain, **common)
            for result, gain in history
        ]
        return trust_region(Knobs(max_num_seqs=8), Policy(), lessons)[Knob.SEQUENCES][1]

    held, off, failed = (Result.PROMOTED, 2.1), (Result.PROMOTED, 1.2), (Result.ROLLED_BACK, None)
    assert [most_sequences(*each) for each in ([], [held], [off], [failed])] == [32, 64, 32, 16]


def test_a_gain_in_one_world_alone_does_not_pass_if_the_others_lose():
    closed, slo = Workload(TRAFFIC.requests[:100], clients=48), Slo(95, {Target.INTER_TOKEN: 0.12})
    fast, slow = (World(config_of(40_000), COST.slowed(times), closed, slo) for times in (0.9, 1.1))
    cautious, bold = Knobs(64, 448, 448), Knobs(64, 640, 640)
    assert compare([fast] * 4, cautious, bold).passes
    assert not compare([fast] * 3 + [slow], cautious, bold).passes
    assert not compare([fast] * 4, cautious, cautious).passes


def test_a_capacity_near_zero_is_none_and_gives_no_ratio():
    policy = Policy(slo=Slo(95, {Target.FIRST_TOKEN: 0.2}), given={Knob.SEQUENCES: 1})
    world = World(config_of(40_000), COST, TRAFFIC, policy.slo)
    comparison, gain = compare([world], policy.start, Knobs()), gain_over_spec([world], policy, Knobs(), 1, 0)
    assert world.capacity(policy.start) == 0 < world.worth(policy.start)
    assert comparison.passes and "times" not in str(comparison)
    assert gain.capacity is gain.replicas_saved is None and "the spec's knobs give none" in str(gain)


def test_gains_are_counted_in_whole_replicas_and_money():
    policy = Policy(given={Knob.SEQUENCES: 4}, hourly_price=2)
    world = World(config_of(40_000), COST, TRAFFIC.at_rate(5), Slo())
    before, after = (
        math.ceil(3 * world.workload.tokens_per_second / world.capacity(each))
        for each in (policy.start, Knobs())
    )
    gain = gain_over_spec([world], policy, Knobs(), 3, 0)
    assert (gain.replicas_saved.mean, gain.saved_per_month.mean) == (before - after, (before - after) * 1460)
    assert before > after


def test_a_resample_keeps_the_load_and_few_requests_vary_more():
    def spread(requests):
        workload = MIXES["chat"].draw(requests, rate=3)
        resamples = [workload.resampled(random.Random(seed), 600) for seed in range(12)]
        assert resamples[0].tokens_per_second == pytest.approx(workload.tokens_per_second, rel=0.02)
        totals = [each.output_tokens for each in resamples]
        return max(totals) / min(totals) - 1

    assert spread(20) > 3 * spread(1200)


def test_bursts_that_come_like_clockwork_are_steady_traffic():
    assert Workload([Arrival(2 * (index // 6), 8, 8) for index in range(600)]).burstiness < 1


def test_drift_is_what_neighbouring_slices_share():
    rng = random.Random(0)
    jittery = [Slice("", at, rng.lognormvariate(0, 0.1), 0) for at in range(120)]
    drifting = [replace(each, slowness=1 + 0.14 * math.sin(each.start / 8)) for each in jittery]
    assert Speed.of(jittery).drift < 0.04 and Speed.of(drifting).drift == pytest.approx(0.1, rel=0.15)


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
    found = best_from(Knobs(128, 2048, 2048), [World(config_of(40_000), cost, closed, slo)], Policy(slo=slo))
    assert found.max_num_seqs == 1
