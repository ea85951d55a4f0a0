import random
from dataclasses import replace

import numpy as np
import pytest

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.records import StepRecord
from setpoint_tuner.mixes import MIXES, SyntheticMix, between
from setpoint_tuner.observation import Replica
from setpoint_tuner.outcomes import Outcome, Requests
from setpoint_tuner.policy import Policy
from setpoint_tuner.profiles import load_profile
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.calibration import Calibration
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.cost import CostModel, Shape
from setpoint_tuner.twin.fitting import Timing, Timings, fit, misfit, with_noise
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.window import FEWEST_REQUESTS, latest_traffic, since_last_shift
from setpoint_tuner.twin.worlds import resampled_costs
from setpoint_tuner.workload import Workload
from testkit.simulation.plant import Plant

H100 = load_profile("llama2-70b-8xh100")
NO_SLO = Slo()
COST = CostModel(0.02, 0.0, ((16, 0.002),), 0.005, 0.001, 0.0, 1e-7, 2e-6, noise=0.05)


def config_of(blocks):
    return SchedulerConfig(MemoryPlan(blocks, 0, 0, 0, 1, 16), 4096, prefix_caching=False)


def test_a_fit_predicts_steps_at_knobs_that_it_has_not_seen():
    def steps(**given):
        policy = Policy(given={Knob(name): value for name, value in given.items()})
        plant = Plant(policy, rate=1.5, prompts=(20, 400), outputs=(20, 100), clock=COST)
        plant.advance(80)
        return list(plant.engines[0].steps)

    seen = steps(maxNumSeqs=8, maxNumBatchedTokens=128)
    cost = with_noise(fit(Timings(seen)), seen)
    assert misfit(cost, Timings(steps(maxNumSeqs=32, maxNumBatchedTokens=512))) < 0.05
    assert cost.noise == pytest.approx(0.05, abs=0.02)


@pytest.mark.parametrize("blocks", [4000, 150], ids=["roomy", "preempting"])
def test_a_replay_agrees_with_the_scheduler_run_step_by_step(blocks):
    policy = Policy(given={Knob.SEQUENCES: 16, Knob.BUDGET: 96, Knob.MEMORY: 1.0})
    plant = Plant(policy, clients=20, prompts=(20, 400), outputs=(20, 200), blocks=blocks, clock=COST)
    plant.advance(400)
    workload = latest_traffic(plant.observe().requests, 1)
    replay = Replayer(plant.config, COST, workload).replay(policy.start, NO_SLO)
    ended = plant.ended[40:]
    assert (workload.clients, replay.preemptions > 0) == (20, blocks == 150)
    assert replay.tokens_per_second == pytest.approx(
        sum(each.output_tokens for each in plant.ended) / 400, rel=0.06
    )
    assert replay.seconds[Target.LATENCY] == pytest.approx(
        np.percentile([e.end - e.arrival for e in ended], 95), rel=0.08
    )
    gaps = np.concatenate([each.gaps_ms for each in ended]) / 1000
    assert replay.seconds[Target.INTER_TOKEN] == pytest.approx(np.percentile(gaps, 95), rel=0.08)


def test_more_sequences_than_memory_holds_gain_nothing_and_preempt():
    replayer = Replayer(config_of(200), COST, SyntheticMix(between(50, 100), between(200, 400)).draw(150))
    fitting, beyond = (replayer.replay(Knobs(seqs, 256, 256, 1), NO_SLO, clients=64) for seqs in (7, 64))
    roomy = Replayer(config_of(9999), COST, replayer.traffic).replay(
        Knobs(64, 256, 256, 1), NO_SLO, clients=64
    )
    assert (fitting.preemptions, roomy.preemptions) == (0, 0) and beyond.preemptions > 50
    held = replayer.replay(Knobs(20, 256, 256, 1), NO_SLO, clients=64)
    assert beyond.tokens_per_second < 1.02 * held.tokens_per_second < 0.8 * roomy.tokens_per_second


@pytest.mark.parametrize("hit", [{"prefix": (1, 2)}, {"cached_tokens": 1024}], ids=["shared", "private"])
def test_prefix_hits_raise_capacity(hit):
    cold = SyntheticMix(between(1100, 1200), between(10, 20)).draw(150)
    warm = Workload([replace(each, **hit) for each in cold.requests])
    slo = Slo(95, {Target.FIRST_TOKEN: 1})
    without, cached = (
        capacity(Replayer(H100.config, H100.cost, each), Knobs(), slo) for each in (cold, warm)
    )
    assert cached > 3 * without > 0


@pytest.mark.parametrize("rate", [0.2, 2, 6])
def test_open_loop_traffic_is_not_taken_for_closed_even_in_overload(rate):
    plant = Plant(Policy(), rate=rate)
    plant.advance(600 / rate)
    workload = latest_traffic(plant.observe().requests, 1)
    assert workload.clients is None and plant.assess().offered(48) == pytest.approx(48 * rate, rel=0.2)


def test_lengths_are_not_taken_from_the_first_answers_to_end():
    plant = Plant(Policy(), rate=6, outputs=(4, 200))
    plant.advance(30)
    assert len(plant.ended) > FEWEST_REQUESTS and np.mean([each.output_tokens for each in plant.ended]) < 70
    assert latest_traffic(plant.observe().requests, 1) is None
    plant.advance(170)
    workload = latest_traffic(plant.observe().requests, 1)
    assert workload.output_tokens / len(workload) == pytest.approx(102, rel=0.15)


def measurements_of(clock, budget):
    policy = Policy(given={Knob.BUDGET: budget, Knob.SEQUENCES: 16})
    plant, calibration = Plant(policy, rate=1, prompts=(20, 400), outputs=(4, 8), clock=clock), Calibration()
    for _ in range(10):
        plant.advance(20)
        calibration.observe(replicas := plant.observe().replicas)
    return calibration.measurements(replicas)


@pytest.mark.parametrize("tile", [1, 64])
def test_the_tile_that_steps_are_padded_to_is_found(tile):
    costs = resampled_costs(measurements_of(replace(COST, tile=tile, noise=0.01), 512), 8, seed=0)
    assert {each.tile for each in costs} == {tile}


def test_worlds_agree_on_steps_that_were_measured_and_differ_on_larger_ones():
    costs = resampled_costs(measurements_of(COST, 256), 8, seed=0)
    seen, unseen = (
        [each.seconds(size, 0, 1, 0, 0) / COST.seconds(size, 0, 1, 0, 0) for each in costs]
        for size in (256, 2048)
    )
    assert seen == pytest.approx([1] * 8, rel=0.05)
    assert min(unseen) > 0.95 and max(unseen) > 1.2 * min(unseen)


def test_with_only_long_prompts_measured_a_short_one_is_expected_to_be_cheap():
    cost = CostModel(0.012, 1.5e-4, ((16, 3.5e-4),), noise=0.15)
    plant, calibration = Plant(Policy(), rate=3, prompts=(100, 400), clock=cost), Calibration()
    for _ in range(4):
        plant.advance(10)
        calibration.observe(replicas := plant.observe().replicas)
    costs = resampled_costs(calibration.measurements(replicas), 12, seed=0)
    short = [each.seconds(32, 3, 3, 512, 600) / cost.seconds(32, 3, 3, 512, 600) for each in costs]
    assert min(short) > 0.8 and sorted(short)[6] < 1.35


def test_a_smaller_batch_is_not_taken_for_a_faster_machine():
    clock, steps, now = CostModel(0.03, decode=3e-4), [], 0.0
    for size in [110] * 400 + [66] * 400:
        seconds = clock.seconds(0, size, size, 0, 0)
        steps.append(StepRecord(now, seconds, 0, 0, 0, size, size, 0, 0, size, 0, 0, ()))
        now += seconds
    calibration, replicas = Calibration(), [Replica("e", "e", "", config_of(99), Knobs(), 0, 0, None, steps)]
    calibration.observe(replicas)
    measured = calibration.measurements(replicas)
    assert measured.slices[-1].slowness == pytest.approx(1, abs=0.05)
    assert measured.cost.seconds(0, 16, 16, 0, 0) == pytest.approx(clock.seconds(0, 16, 16, 0, 0), rel=0.1)


def test_a_trials_larger_steps_are_not_blended_with_those_before_it():
    truth = CostModel(0.05, bends=((512, 5e-5), (2048, 5e-5)))
    sizes = [400] * 100 + [1500] * 100 + [2112] * 500 + [3840] * 30
    steps = [StepRecord(n, truth.seconds(n, 0, 0, 0, 0), 0, n, 0, 0, 0, 0, 0, 1, 0, 0, ()) for n in sizes]
    predicted = fit(Timings(steps)).seconds(3840, 0, 0, 0, 0)
    assert predicted == pytest.approx(truth.seconds(3840, 0, 0, 0, 0), rel=0.02)


def test_a_few_slow_steps_do_not_invent_a_cost():
    truth = CostModel(0.01, bends=((4, 0.0012),))
    shapes = [Shape(0, n, n, 0, 0) for n in (1, 2, 4, 8, 32)] + [Shape(n, 0, 1, 0, 0) for n in (16, 32, 256)]
    slow = Timing(Shape(8, 0, 1, 0, 0), 3 * truth.seconds(8, 0, 1, 0, 0), count=2)
    cost = fit([slow, *(Timing(shape, truth.seconds(*shape), count=30) for shape in shapes)])
    assert cost.seconds(16, 0, 1, 0, 0) == pytest.approx(truth.seconds(16, 0, 1, 0, 0), rel=0.05)


@pytest.mark.parametrize("kinds", [1, 10])
def test_a_bend_that_many_steps_are_not_twice_past_is_fitted(kinds):
    truth = CostModel(0.05, bends=((512, 4e-5), (2048, 6e-5)))
    shapes = [Shape(tokens, 0, 0, 0, 0) for tokens in (100, 400, 800, 1500, 3900)]
    cost = fit(Timing(shape, truth.seconds(*shape), count=50 // kinds) for shape in kinds * shapes)
    assert cost.seconds(2048, 0, 0, 0, 0) == pytest.approx(truth.seconds(2048, 0, 0, 0, 0), rel=0.05)


def test_a_shift_in_lengths_is_found_and_chance_is_not():
    rng = random.Random(0)

    def outcomes(times, prompt):
        return [
            Outcome(t, t + 1, "ok", prompt_tokens=rng.randint(1, prompt), output_tokens=rng.randint(1, 99))
            for t in times
        ]

    steady = outcomes(range(500), 200)
    assert since_last_shift(Requests.of(steady), 600) < 0
    just_shifted = Requests.of(steady + outcomes(range(500, 540), 2000))
    assert since_last_shift(just_shifted, 600) == pytest.approx(500, abs=5)

    doubled, tenfold = (Requests.of(steady + outcomes(range(500, 700), prompt)) for prompt in (400, 2000))
    assert since_last_shift(doubled, 700) == pytest.approx(500, abs=20)
    assert since_last_shift(doubled, 700, is_urgent=False) < 0
    assert since_last_shift(tenfold, 700, is_urgent=False) == pytest.approx(500, abs=5)


@pytest.mark.parametrize(
    "lull", [(0, 1, 86400), (200, 201, 86400), (0, 150, 50)], ids=["stray", "night", "slow"]
)
def test_a_lull_does_not_lower_capacity(lull):
    (first, last, pause), steady, slo = lull, MIXES["chat"].draw(600), Slo(95, {Target.FIRST_TOKEN: 1})
    delays = (pause * (min(max(index, first), last) - first) for index in range(600))
    times = [each.arrival + delay for each, delay in zip(steady.requests, delays, strict=True)]

    def capacity_at(times):
        outcomes = [
            Outcome(at, at + 1, "ok", prompt_tokens=each.prompt_tokens, output_tokens=each.output_tokens)
            for at, each in zip(times, steady.requests, strict=True)
        ]
        return capacity(
            Replayer(H100.config, H100.cost, latest_traffic(Requests.of(outcomes), 1)), Knobs(), slo
        )

    assert capacity_at(times) == pytest.approx(capacity_at([e.arrival for e in steady.requests]), rel=0.15)


def test_a_pool_that_just_holds_the_longest_request_serves_it():
    workload = SyntheticMix(between(3138, 3138), between(20, 20)).draw(20)
    assert capacity(Replayer(config_of(198), COST, workload), Knobs(gpu_memory_utilization=1), NO_SLO) > 0


def test_each_choice_of_a_request_is_load():
    outcomes = [Outcome(t, t + 0.1, "ok", prompt_tokens=9, output_tokens=10, choices=4) for t in range(50)]
    assert latest_traffic(Requests.of(outcomes), 1).tokens_per_second == pytest.approx(40, rel=0.05)


def test_the_cost_of_reading_experts_levels_off_once_all_are_in_use():
    truth = CostModel(0.005, 2e-4, experts=0.06, expert_share=0.25)
    shapes = [Shape(0, n, n, 0, 0) for n in (1, 2, 3, 6, 12)] + [Shape(n, 0, 1, 0, 0) for n in (24, 64)]
    timings = [Timing(shape, truth.seconds(*shape), count=30) for shape in shapes]
    mixture, dense = (fit(timings, expert_share=share).seconds(0, 48, 48, 0, 0) for share in (0.25, 0))
    assert mixture == pytest.approx(truth.seconds(0, 48, 48, 0, 0), rel=0.03) and dense > 1.3 * mixture


def test_ranks_multiply_capacity_and_in_lockstep_each_waits_for_the_others_prompts():
    profile, slo = load_profile("llama2-70b-8xh100"), Slo(95, {Target.FIRST_TOKEN: 2})
    workload = SyntheticMix(between(200, 2000), between(50, 150)).draw(1500, seed=0)

    def of(**ranks):
        return capacity(Replayer(replace(profile.config, **ranks), profile.cost, workload), Knobs(), slo)

    alone, free = of(), of(data_parallel_ranks=4)
    assert 3.9 * alone < free < 5 * alone
    assert alone < of(data_parallel_ranks=4, ranks_in_lockstep=True) < 0.97 * free
