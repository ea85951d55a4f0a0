"""The whole live loop, on a simulated deployment."""

from dataclasses import replace

import pytest
import yaml

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.controller import SetKnobs, decide
from setpoint_tuner.observation import Observation
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Slo, Target, Verdict
from setpoint_tuner.state import MOST_TRIALS_KEPT, Goal, Phase, Result
from simulation.plant import NAME, URL, Plant

POOR = Policy(slo=Slo(95, {Target.LATENCY: 10}), given={Knob.SEQUENCES: 1, Knob.BUDGET: 32})
SEEDS = range(3)


def results(state):
    return [trial.result for trial in state.trials]


def is_settled(state):
    return state.phase is Phase.SETTLED


def in_a_trial(policy=POOR):
    plant = Plant(policy, rate=2.3)
    assert plant.run(120, until=lambda state: state.trial).trial
    return plant


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("load", [{"rate": 2.3}, {"clients": 16}], ids=["open-loop", "closed-loop"])
def test_from_poor_knobs_it_meets_the_slo(load, seed):
    plant = Plant(POOR, **load, seed=seed)
    state = plant.run(400, until=is_settled)
    assert (state.phase, plant.verdict()) == (Phase.SETTLED, Verdict.MET)
    assert state.knobs.max_num_seqs >= 4 and state.trials_run <= 6


@pytest.mark.parametrize("seed", SEEDS)
def test_from_huge_knobs_it_lowers_them_until_the_gaps_hold(seed):
    policy = Policy(slo=Slo(95, {Target.INTER_TOKEN: 0.4}), given={Knob.BUDGET: 8192, Knob.CHUNK: 8192})
    plant = Plant(policy, clients=4, prompts=(400, 800), outputs=(12, 36), seed=seed)
    state = plant.run(400, until=is_settled)
    assert (state.phase, plant.verdict()) == (Phase.SETTLED, Verdict.MET)
    assert 30 < state.knobs.max_num_batched_tokens < 100


def test_steps_that_take_many_seconds_can_still_be_measured():
    plant = Plant(
        Policy(slo=Slo(95, {Target.INTER_TOKEN: 1})),
        clients=32,
        prompts=(800, 1000),
        outputs=(8, 16),
        blocks=40000,
    )
    assert plant.run(400, until=lambda state: state.trials).knobs.max_num_batched_tokens < 250


def test_with_the_budget_pinned_the_chunk_shortens_the_gaps():
    pinned = {Knob.BUDGET: 2048}
    policy = Policy(slo=Slo(95, {Target.INTER_TOKEN: 0.3}), lowest=pinned, highest=pinned)
    plant = Plant(policy, clients=6, prompts=(300, 600), outputs=(8, 24))
    plant.run(700, until=is_settled)
    assert plant.verdict() is Verdict.MET


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("gap", [0.022, 0.025], ids=["never-reachable", "reachable-only-at-less-load"])
def test_shorter_gaps_are_not_bought_with_a_backlog(seed, gap):
    plant = Plant(Policy(slo=Slo(95, {Target.LATENCY: 10, Target.INTER_TOKEN: gap})), rate=2.3, seed=seed)
    state = plant.run(600)
    assert state.knobs.max_num_seqs >= 3  # two can't keep up
    assert state.trials_run < 20


@pytest.mark.parametrize("seed", SEEDS)
def test_with_no_bottleneck_to_aim_at_it_still_finds_something_to_try(seed):
    plant = Plant(Policy(slo=Slo(95, {Target.LATENCY: 2})), clients=1, outputs=(200, 300), seed=seed)
    assert plant.run(130 + 2 * seed, until=lambda state: state.trial).trial


def test_when_memory_is_the_bottleneck_it_raises_that():
    plant = Plant(replace(POOR, given={Knob.MEMORY: 0.1}), clients=16, blocks=60)
    assert plant.run(200).knobs.gpu_memory_utilization > 0.2


def test_a_queue_that_only_comes_and_goes_is_tuned_away_too():
    plant = Plant(replace(POOR, slo=Slo(95, {Target.FIRST_TOKEN: 0.5})), rate=0.45)
    state = plant.run(1500, until=is_settled)
    assert (plant.verdict(), Result.PROMOTED in results(state)) == (Verdict.MET, True)


def test_more_throughput_is_not_bought_with_a_target_that_holds():
    plant = Plant(replace(POOR, slo=Slo(95, {Target.INTER_TOKEN: 0.05})), clients=64)
    state = plant.run(600)
    assert Result.ROLLED_BACK in results(state) and 1 < state.knobs.max_num_seqs < 9


def test_with_the_slo_met_and_no_queue_it_tries_nothing():
    state = Plant(replace(POOR, given={}), rate=1.5).run(200)
    assert (state.phase, state.trials_run) == (Phase.SETTLED, 0)


def test_bounds_hold_and_a_pinned_knob_never_moves():
    pinned = {Knob.CHUNK: 20, Knob.MEMORY: 0.5}
    plant = Plant(replace(POOR, lowest=pinned, highest=pinned | {Knob.SEQUENCES: 3}), rate=2.3)
    plant.run(150)
    assert {(knobs.chunk_size, knobs.gpu_memory_utilization) for knobs in plant.applied} == {(20, 0.5)}
    assert max(knobs.max_num_seqs for knobs in plant.applied) == 3


def test_knobs_that_crash_the_engine_are_given_up_and_avoided():
    plant = Plant(POOR, clients=16)
    plant.crashes_at = lambda knobs: knobs.max_num_seqs > 6
    state = plant.run(300)
    crashed = [trial.knobs.max_num_seqs for trial in state.trials if trial.result is Result.CRASHED]
    assert crashed and crashed == sorted(set(crashed), reverse=True)
    assert 1 < state.knobs.max_num_seqs <= 6


def test_a_setting_that_drops_its_slowest_requests_loses():
    plant = Plant(POOR, clients=16)
    plant.drops = lambda knobs, request: knobs != POOR.start and request.max_tokens > 54
    state = plant.run(200)
    assert set(results(state)) == {Result.ROLLED_BACK} and "were lost" in state.trials[0].reason
    assert state.knobs == POOR.start


def test_when_every_trial_fails_it_backs_off_and_says_why():
    plant = Plant(POOR, clients=16)
    plant.drops = lambda knobs, request: knobs != POOR.start and request.id % 2
    state = plant.run(600, until=lambda state: state.phase is Phase.BACKING_OFF)
    assert "3 trials in a row were not promoted" in state.message and "were lost" in state.message
    assert plant.run(100).trials_run == 3


@pytest.mark.parametrize("missing", [{"outcomes": None}, {"replicas": []}])
def test_missing_data_starts_nothing(missing):
    plant = Plant(POOR, rate=2.3)
    plant.advance(60)
    assert plant.decide(replace(plant.observe(), **missing)) == []
    assert plant.state.phase is Phase.WAITING


def test_idleness_starts_nothing():
    state = Plant(POOR, clients=0).run(100)
    assert (state.phase, state.trials_run) == (Phase.OBSERVING, 0)


@pytest.mark.parametrize(
    ("disturb", "reason"),
    [
        (lambda seen: replace(seen, outcomes=None), "the gateway stopped answering"),
        (lambda seen: replace(seen, members=frozenset([NAME, "another"])), "the replicas changed"),
        (lambda seen: replace(seen, replicas=[replace(seen.replicas[0], lease=None)]), "its lease ended"),
    ],
)
def test_a_disturbed_trial_is_voided_and_the_last_good_knobs_return(disturb, reason):
    plant = in_a_trial()
    assert plant.decide(disturb(plant.observe())) == [SetKnobs(URL, POOR.start)]
    assert (results(plant.state), reason in plant.state.message) == ([Result.VOIDED], True)
    assert plant.state.failures == 0


def test_one_slow_answer_is_no_crash_but_a_long_silence_is():
    plant = in_a_trial()
    plant.run(4)
    plant.now += 99
    for seconds, expected in ((2, []), (20, [Result.CRASHED])):
        for _ in range(seconds // 2):
            plant.now += 2
            plant.decide(Observation(frozenset([NAME]), [], []))
        assert results(plant.state) == expected


def test_a_trial_runs_on_one_replica_and_a_newcomer_gets_the_promoted_knobs():
    plant = Plant(POOR, rate=2.3)
    plant.advance(60)
    seen = plant.observe()
    newcomer = replace(seen.replicas[0], name="new", url="http://new", knobs=Knobs(), steps=[])
    state, actions = decide(
        None,
        Observation(frozenset([NAME, "new"]), [*seen.replicas, newcomer], seen.outcomes),
        plant.now,
        POOR,
    )
    assert actions == [SetKnobs(URL, state.trial.knobs, "trial-1"), SetKnobs("http://new", POOR.start)]


def test_an_edited_knob_wins_and_the_others_stay_as_promoted():
    plant = Plant(POOR, rate=2.3)
    promoted = plant.run(200, until=lambda state: state.trials).knobs
    plant.policy = replace(POOR, given=POOR.given | {Knob.MEMORY: 0.5})
    assert plant.run(2).knobs == replace(promoted, gpu_memory_utilization=0.5) != POOR.start
    plant.policy = replace(POOR, given=plant.policy.given | {Knob.BUDGET: 2})
    assert plant.run(2).knobs == Knobs(2, 2, 2, 0.5)
    plant.policy = replace(POOR, subject="another model")
    assert plant.run(2).knobs == POOR.start


def test_saving_the_promoted_knobs_changes_nothing_that_runs():
    plant = Plant(POOR, rate=2.3)
    before = plant.run(600, until=is_settled)
    saved = yaml.safe_load(before.patch)["spec"]["engine"]
    assert saved == before.knobs.by_name() != POOR.start.by_name()
    plant.policy = replace(POOR, given={Knob(name): value for name, value in saved.items()})
    assert plant.decide(plant.observe()) == []
    assert plant.state.model_dump(exclude={"spec_knobs"}) == before.model_dump(exclude={"spec_knobs"}) | {
        "patch": None
    }


def test_an_edit_voids_the_trial():
    plant = in_a_trial()
    plant.policy = replace(POOR, mode=Mode.DISABLED)
    state = plant.run(2)
    assert (results(state), state.phase, plant.scheduler.knobs) == (
        [Result.VOIDED],
        Phase.DISABLED,
        POOR.start,
    )


def test_recommend_changes_nothing():
    plant = Plant(replace(POOR, mode=Mode.RECOMMEND), rate=2.3)
    state = plant.run(60)
    assert (plant.applied, state.knobs, state.phase) == ([], POOR.start, Phase.RECOMMENDING)
    assert state.recommendation.max_num_seqs > 1


def test_candidates_can_come_from_another_source():
    plant = Plant(POOR, rate=2.3)
    plant.advance(60)
    state, _ = decide(None, plant.observe(), plant.now, POOR, lambda *_: Knobs(5, 50, 25, 0.8))
    assert state.trial.knobs == Knobs(5, 50, 25, 0.8)


def test_the_history_is_bounded():
    plant = in_a_trial()
    running = plant.state.trial
    for _ in range(3 * MOST_TRIALS_KEPT):
        plant.state = plant.state.model_copy(update={"trial": running})
        plant.decide(replace(plant.observe(), outcomes=None))
    assert len(plant.state.trials) == MOST_TRIALS_KEPT and len(plant.state.model_dump_json()) < 16_000


def test_a_machine_that_speeds_up_as_a_trial_starts_earns_it_no_promotion():
    plant = Plant(POOR, clients=16)
    plant.advance(60)
    plant.state, _ = decide(
        None, plant.observe(), plant.now, POOR, lambda *_: replace(POOR.start, chunk_size=24)
    )
    plant.engines[0].set_knobs(SetKnobs(URL, plant.state.trial.knobs, "trial-1"))
    plant.slowness = lambda now, knobs: 0.75
    (trial,) = plant.run(100, until=lambda state: state.trials).trials
    assert (trial.result, "against a control" in trial.reason) == (Result.NO_GAIN, True)
    assert plant.applied == [trial.knobs, POOR.start]


def test_a_step_that_runs_out_of_memory_makes_its_knobs_infeasible():
    plant = Plant(POOR, clients=16)
    plant.runs_out_at = lambda knobs: knobs != POOR.start
    (trial,) = plant.run(100, until=lambda state: state.trials).trials
    assert (trial.result, trial.reason) == (Result.CRASHED, "a step ran out of memory")


def test_the_end_of_a_burst_earns_a_trial_no_promotion():
    plant = Plant(Policy(slo=Slo(95, {Target.LATENCY: 2})), rate=2.6, seed=1)
    assert plant.run(300, until=lambda state: state.trial).trial.goal is Goal.SHORTER_WAITS
    plant.rate = 0.4
    assert Result.PROMOTED not in results(plant.run(700, until=lambda state: state.trials))


def test_an_engine_that_refuses_every_trial_is_not_asked_for_ever():
    plant = Plant(POOR, clients=16)
    plant.engines[0].set_knobs = lambda action: None
    state = plant.run(200)
    assert state.trials_run <= 6 and "the engine refused its knobs" in state.message
