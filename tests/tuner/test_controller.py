"""The tuner as it is shipped, on a simulated deployment."""

import re
from copy import deepcopy
from dataclasses import replace
from itertools import count, pairwise
from math import prod
from unittest.mock import patch

import pytest
import yaml

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.controller import SetKnobs, decide, follow_spec
from setpoint_tuner.deciding.agenda import ANSWERS, Ask, Topic
from setpoint_tuner.deciding.promotion import Findings
from setpoint_tuner.forecast import Kind, Range
from setpoint_tuner.mixes import SyntheticMix, between
from setpoint_tuner.observation import Observation, Outcome
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Slo, Target, Verdict, judge
from setpoint_tuner.state import MOST_TRIALS_KEPT, Phase, Result
from setpoint_tuner.workload import Arrival
from testkit.simulation.plant import NAME, START, URL, Plant

POOR = Policy(slo=Slo(95, {Target.LATENCY: 10}), given={Knob.SEQUENCES: 1, Knob.BUDGET: 32})
CRAMPED = Policy(
    slo=Slo(95, {Target.LATENCY: 6}), given={Knob.SEQUENCES: 2, Knob.BUDGET: 64}, hourly_price=3.6
)
BETTER = Knobs(4, 32, 32)


def results(state):
    return [trial.result for trial in state.trials]


def is_settled(state):
    return state.phase is Phase.SETTLED


def has_a_result(state):
    return state.trials


def finding(knobs):
    """Every search gives these knobs, at once."""
    return patch.dict(ANSWERS, {Topic.SEARCH: lambda _: Findings([], knobs)})


def trying(knobs=BETTER, policy=POOR, **load):
    plant = Plant(policy, **(load or {"clients": 16}))
    with finding(knobs):
        assert plant.run(600, until=lambda state: state.trial).trial.knobs == knobs
    return plant


def test_it_says_how_long_until_it_has_enough_requests():
    plant = Plant(Policy(slo=Slo(95, {Target.LATENCY: 60})), rate=0.5)
    message = plant.run(600, until=lambda state: "60 of" in state.message).message
    assert re.fullmatch(r"Collecting requests: 60 of about 120\. About (2m|1\d\ds) to go\.", message)


def about_to_search(**load):
    plant = Plant(POOR, **load)
    with finding(None):
        plant.run(600, until=lambda state: state.message == "Searching for better knobs.")
    return plant


@pytest.fixture(autouse=True)
def _short_replays(monkeypatch):
    """The only thing that differs, and not for `_tuned`, which is set up before this."""
    monkeypatch.setattr("setpoint_tuner.twin.worlds.WORLD_REQUESTS", 120)


@pytest.fixture(scope="module")
def _tuned():
    plant = Plant(CRAMPED, rate=1.2)
    assert is_settled(plant.run(900, until=is_settled))
    return plant


@pytest.fixture
def tuned(_tuned):
    """A deployment of its own, in the state that the shared one settled in."""
    plant = Plant(CRAMPED, rate=1.2, start=_tuned.now)
    plant.state, plant.ended = _tuned.state, list(_tuned.ended)
    plant.engines[0].boot(_tuned.state.knobs)
    plant.engines[0].steps = deepcopy(_tuned.engines[0].steps)
    return plant


@pytest.mark.xdist_group("tuned")
class TestOnceSettled:
    def test_it_has_found_headroom_and_never_broken_the_slo(self, _tuned):
        state = _tuned.state
        first, forecast = state.trials[0], state.forecast
        assert state.knobs.max_num_seqs > 3 and first.result is Result.PROMOTED
        assert first.prediction.gain == pytest.approx(first.gain, rel=0.25) and first.gain > 1.2
        predicted, measured = first.prediction.at_this_load.seconds, first.measured.seconds
        assert predicted[Target.LATENCY] == pytest.approx(measured[Target.LATENCY], rel=0.4)
        assert judge(_tuned.ended, CRAMPED.slo, _tuned.now).verdict is Verdict.MET

        assert forecast.trusted and forecast.step_error < 0.1 and forecast.headroom > 0.5
        assert forecast.offered == pytest.approx(1.2 * 48, rel=0.2)
        assert forecast.cost_per_million_tokens == pytest.approx(1000 / forecast.offered, rel=0.01)
        assert max(forecast.explanation.effects, key=forecast.explanation.effects.get) is Knob.SEQUENCES

    def test_it_says_what_it_has_gained(self, _tuned):
        gain = _tuned.state.gain
        assert 1.5 < gain.capacity.low < gain.capacity.mean < gain.capacity.high
        assert gain.saved_per_month.mean == pytest.approx(gain.replicas_saved.mean * 3.6 * 730, rel=0.001)
        assert "times the capacity of the spec's knobs" in str(gain) and "a month" in str(gain)

    def test_each_figure_says_of_which_kind_it_is(self, _tuned):
        first = _tuned.state.trials[0]
        assert first.prediction.at_this_load.kind is _tuned.state.gain.kind is Kind.PREDICTED
        assert first.measured.kind is first.before.kind is Kind.OBSERVED

    def test_it_has_given_up_no_memory(self, _tuned):
        assert min(each.gpu_memory_utilization for each in _tuned.applied) >= 0.9

    def test_its_state_stays_small(self, _tuned):
        full = _tuned.state.model_copy(update={"trials": _tuned.state.trials[:1] * MOST_TRIALS_KEPT})
        assert len(full.model_dump_json()) < 28_000

    def test_saving_the_promoted_knobs_changes_nothing_that_runs(self, tuned):
        before = tuned.state
        saved = yaml.safe_load(before.patch)["spec"]["engine"]
        assert saved == before.knobs.by_name() != CRAMPED.start.by_name()
        tuned.policy = replace(CRAMPED, given={Knob(name): value for name, value in saved.items()})
        assert tuned.decide(tuned.observe()) == []
        after = tuned.state
        assert (after.patch, after.gain, after.spec_knobs) == (None, None, tuned.policy.given)
        kept = {"knobs", "phase", "trials", "last_search", "settled_at"}
        assert after.model_dump_json(include=kept) == before.model_dump_json(include=kept)

    def test_an_edited_knob_wins_and_the_others_stay_as_promoted(self, tuned):
        promoted, policy = tuned.state.knobs, replace(CRAMPED, given=CRAMPED.given | {Knob.MEMORY: 0.5})
        state = follow_spec(tuned.state, policy, tuned.now)
        assert state.knobs == replace(promoted, gpu_memory_utilization=0.5) != CRAMPED.start
        policy = replace(CRAMPED, given=policy.given | {Knob.BUDGET: 2})
        assert follow_spec(state, policy, tuned.now).knobs == Knobs(2, 2, 2, 0.5)
        assert follow_spec(state, replace(CRAMPED, subject="another"), tuned.now).knobs == CRAMPED.start


@pytest.mark.parametrize("load", [{"rate": 2.3}, {"clients": 16}], ids=["open", "closed"])
def test_from_poor_knobs_it_meets_the_slo(load):
    plant = Plant(POOR, **load)
    state = plant.run(600, until=lambda state: state.trials and plant.verdict() is Verdict.MET)
    assert plant.verdict() is Verdict.MET and state.knobs.max_num_seqs >= 4 and state.trials_run <= 4


def test_an_engine_that_is_starved_by_waves_of_requests_is_mended_within_minutes():
    def waves():
        """Thirteen at once, and the next thirteen as the last of those would end at one sequence."""
        return (Arrival(14 * (index % 13 == 0), 12, 32 + 16 * (index % 3)) for index in count())

    plant = Plant(replace(POOR, slo=Slo(95, {Target.LATENCY: 8})), traffic=waves())
    assert Result.PROMOTED in results(plant.run(240, until=lambda state: Result.PROMOTED in results(state)))
    plant.run(240, until=lambda _: plant.verdict() is Verdict.MET)
    assert plant.verdict() is Verdict.MET


def test_the_gains_of_successive_promotions_multiply_to_the_whole():
    plant = Plant(replace(CRAMPED, slo=Slo(95, {Target.LATENCY: 20})), rate=1.2)
    for number, knobs in enumerate((Knobs(3, 64, 64), Knobs(4, 64, 64), Knobs(8, 64, 64)), 1):
        with finding(knobs):
            plant.run(600, until=lambda state, number=number: len(state.trials) == number)
    with finding(None):
        state = plant.run(100, until=lambda state: state.gain)
    assert results(state) == [Result.PROMOTED] * 3
    assert prod(each.gain for each in state.trials) == pytest.approx(state.gain.capacity.mean, rel=0.01)


def test_what_a_setting_costs_is_said_beside_what_it_gains():
    policy = Policy(
        slo=Slo(95, {Target.FIRST_TOKEN: 12, Target.INTER_TOKEN: 0.15}), lowest={Knob.SEQUENCES: 64}
    )
    plant = Plant(policy, rate=0.6, prompts=(100, 300), outputs=(10, 20))
    state = plant.run(1500, until=lambda state: state.gain)
    assert "at the cost of" in str(state.trials[0].prediction)
    assert Target.FIRST_TOKEN in [each.target for each in state.gain.costs]


def test_a_forecast_is_scored_on_later_requests_and_drives_nothing_while_they_contradict_it():
    plant = Plant(replace(CRAMPED, mode=Mode.RECOMMEND, slo=Slo(95, {Target.LATENCY: 60})), rate=0.4)
    first = plant.run(200, until=lambda state: state.forecast).forecast
    assert (first.trusted, first.checks, first.capacity) == (False, [], None)
    assert plant.run(200, until=lambda state: state.forecast.trusted).forecast.capacity

    plant.slowness = lambda now, knobs: 2
    with patch.dict(ANSWERS, {Topic.SEARCH: lambda _: pytest.fail("an untrusted twin searched")}):
        forecast = plant.run(150, until=lambda state: not state.forecast.trusted).forecast
    assert forecast.latency_error > 0.3 and forecast.checks[-1].slowness > 1.3
    assert forecast.capacity is forecast.headroom is forecast.capacity_range is None


@pytest.mark.xdist_group("tuned")
def test_a_capacity_is_never_below_a_load_that_is_being_served(tuned):
    tuned.advance(60)
    forecast = tuned.state.forecast
    for times, is_trusted in ((0.95, True), (0.5, False)):
        low = Range(mean=times * forecast.offered, low=0, high=1.3 * times * forecast.offered)
        tuned.state = tuned.state.updated(forecast=forecast.model_copy(update={"capacity_range": low}))
        tuned.decide(tuned.observe())
        held = tuned.state.forecast
        assert (held.trusted, held.capacity) == (is_trusted, held.offered if is_trusted else None)


def test_demand_counts_what_was_shed_and_is_recent():
    plant = Plant(POOR, rate=1)
    plant.advance(600)
    shed = [Outcome(at, at, "shed") for index in range(80) for at in [plant.now - index / 2]]
    seen = plant.observe()
    assert plant.assess(replace(seen, outcomes=[*seen.outcomes, *shed])).offered(40) == pytest.approx(
        120, rel=0.15
    )


def test_questions_for_the_twin_are_actions():
    plant = Plant(POOR, rate=2.3)
    plant.advance(60)
    assert decide(None, plant.observe(), plant.now, POOR)[1] == [Ask(Topic.FORECAST, is_urgent=True)]


def test_it_starts_again_when_the_traffic_changes():
    plant = Plant(Policy(slo=Slo(95, {Target.INTER_TOKEN: 0.3})), clients=6)
    assert is_settled(plant.run(400, until=is_settled)) and plant.state.trials == []
    plant.prompts, plant.outputs = (300, 600), (12, 36)
    state = plant.run(900, until=lambda state: Result.PROMOTED in results(state))
    assert state.forecast.clients == 6 and state.forecast.headroom is None
    assert state.knobs.chunk_size < 80 and plant.verdict() is Verdict.MET


def bursts(burstiness, outputs):
    arrivals = SyntheticMix(between(8, 16), outputs, burstiness).draw(1000, rate=2).requests
    return (replace(each, arrival=each.arrival - last.arrival) for last, each in pairwise(arrivals))


def one_pause():
    return (Arrival(15 if index == 50 else 0.43, 12, 48) for index in count())


@pytest.mark.parametrize("traffic", [one_pause, lambda: bursts(3, between(32, 64))], ids=["pause", "bursts"])
def test_an_overload_is_searched_early_however_unevenly_it_comes(traffic):
    plant = about_to_search(traffic=traffic())
    assert plant.now < START + 150


def test_steps_that_take_many_seconds_can_still_be_measured():
    policy = Policy(slo=Slo(95, {Target.INTER_TOKEN: 1}))
    plant = Plant(policy, clients=32, prompts=(800, 1000), outputs=(8, 16), blocks=40000)
    (trial,) = plant.run(700, until=has_a_result).trials
    assert trial.result is Result.PROMOTED and trial.measured.seconds[Target.INTER_TOKEN] < 1


def test_with_the_budget_pinned_another_knob_shortens_the_gaps():
    pinned = {Knob.BUDGET: 2048, Knob.MEMORY: 0.5}
    policy = Policy(slo=Slo(95, {Target.INTER_TOKEN: 0.3}), lowest=pinned, highest=pinned)
    plant = Plant(policy, clients=6, prompts=(300, 600), outputs=(8, 24))
    plant.run(700, until=lambda state: state.trials and plant.verdict() is Verdict.MET)
    assert plant.verdict() is Verdict.MET
    assert {(each.max_num_batched_tokens, each.gpu_memory_utilization) for each in plant.applied} == {
        (2048, 0.5)
    }


def test_a_load_that_no_setting_can_take_is_said_to_need_replicas():
    state = Plant(replace(CRAMPED, given={}), rate=4.5).run(900, until=is_settled)
    assert "No setting meets the SLO at this load. It needs 2 replicas" in state.message
    assert state.forecast.headroom < 0


def test_a_trial_that_its_requests_neither_clear_nor_stop_comes_to_an_end():
    plant = trying(Knobs(16), replace(CRAMPED, given={}), rate=4.5)
    (trial,) = plant.run(900, until=has_a_result).trials
    assert trial.result is Result.NO_GAIN and "never showed" in trial.reason


@pytest.mark.xdist_group("tuned")
def test_promoted_knobs_give_way_only_to_a_load_that_is_past_them_beyond_chance(tuned):
    tuned.advance(60)
    promoted, forecast = tuned.state.knobs, tuned.state.forecast
    load = tuned.assess().offered(forecast.tokens_per_request)
    for times, knobs in ((0.98, promoted), (0.5, CRAMPED.start)):
        tuned.state = tuned.state.updated(forecast=forecast.model_copy(update={"fall_back_at": times * load}))
        tuned.decide(tuned.observe())
        assert tuned.state.knobs == knobs


def test_a_target_that_is_out_of_reach_is_named_and_the_other_is_still_tuned_for():
    policy = replace(CRAMPED, slo=Slo(95, {Target.LATENCY: 6, Target.INTER_TOKEN: 0.005}))
    state = Plant(policy, clients=8).run(900, until=is_settled)
    assert "No setting can meet interTokenLatency" in state.message and state.knobs.max_num_seqs > 2


def test_recommend_gives_a_patch_and_changes_nothing():
    plant = Plant(replace(POOR, mode=Mode.RECOMMEND), clients=16)
    plant.run(300, until=lambda state: state.patch)
    state = plant.run(10)
    assert (plant.applied, state.knobs, state.phase) == ([], POOR.start, Phase.RECOMMENDING)
    assert yaml.safe_load(state.patch) == {"spec": {"engine": state.recommendation.by_name()}}
    assert state.recommendation.max_num_seqs > 1


def test_knobs_that_crash_the_engine_are_given_up_and_avoided():
    plant = trying(Knobs(8, 32, 32))
    plant.crashes_at = lambda knobs: knobs.max_num_seqs >= 8
    state = plant.run(400, until=lambda state: Result.PROMOTED in results(state))
    assert results(state) == [Result.CRASHED, Result.PROMOTED] and 1 < state.knobs.max_num_seqs < 8


def test_a_step_that_runs_out_of_memory_is_a_crash():
    plant = trying()
    plant.runs_out_at = lambda knobs: True
    (trial,) = plant.run(100, until=has_a_result).trials
    assert (trial.result, trial.reason) == (Result.CRASHED, "a step ran out of memory")


def test_a_setting_that_drops_its_slowest_requests_loses():
    plant = trying()
    plant.drops = lambda knobs, request: request.max_tokens > 54
    state = plant.run(200, until=has_a_result)
    assert results(state) == [Result.ROLLED_BACK] and "were lost" in state.trials[0].reason
    assert plant.engines[0].knobs == POOR.start


def test_more_throughput_is_not_bought_with_a_target_that_holds():
    plant = trying(Knobs(32, 32, 32), replace(POOR, slo=Slo(95, {Target.INTER_TOKEN: 0.05})), clients=64)
    (trial,) = plant.run(200, until=has_a_result).trials
    assert trial.result is Result.ROLLED_BACK and "it broke interTokenLatency" in trial.reason


def test_shorter_gaps_are_not_bought_with_a_backlog():
    plant = trying(Knobs(1, 4, 4), Policy(slo=Slo(95, {Target.INTER_TOKEN: 0.03})), rate=2.3)
    (trial,) = plant.run(200, until=has_a_result).trials
    assert trial.result is Result.ROLLED_BACK and "can't keep up" in trial.reason


def test_a_cost_that_the_twin_cannot_see_is_caught_in_the_trials_own_steps():
    plant = trying(Knobs(3, 64, 64), replace(CRAMPED, slo=Slo(95, {Target.LATENCY: 60})), clients=3)
    plant.slowness = lambda now, knobs: 1 if knobs.max_num_seqs == 2 else 2
    assert results(plant.run(900, until=has_a_result)) == [Result.NO_GAIN]
    assert plant.applied == [Knobs(3, 64, 64), CRAMPED.start]


def test_a_machine_that_slows_as_a_trial_starts_is_told_apart_by_a_control():
    plant = trying(Knobs(3, 64, 64), replace(CRAMPED, slo=Slo(95, {Target.LATENCY: 60})), rate=0.5)
    plant.slowness = lambda now, knobs: 2
    with finding(Knobs(3, 64, 64)):
        state = plant.run(1200, until=lambda state: len(state.trials) == 2)
    assert results(state) == [Result.VOIDED, Result.PROMOTED] and "machine slowed" in state.trials[0].reason


def test_a_machine_that_speeds_up_as_a_trial_starts_earns_it_no_promotion():
    plant = trying(replace(POOR.start, chunk_size=24))
    plant.slowness = lambda now, knobs: 0.75
    assert results(plant.run(200, until=has_a_result)) == [Result.NO_GAIN]


def test_the_end_of_a_burst_earns_a_trial_no_promotion():
    plant = trying(Knobs(64, 4096, 512), Policy(slo=Slo(95, {Target.LATENCY: 2})), rate=2.6)
    plant.rate = 0.4
    assert results(plant.run(700, until=has_a_result)) == [Result.NO_GAIN]


def test_no_trial_is_promoted_while_an_slo_that_was_met_is_missed():
    plant = trying(Knobs(8, 64, 64), replace(CRAMPED, slo=Slo(95, {Target.LATENCY: 20})), rate=1.2)
    assert plant.state.trial.baseline.met
    seen = plant.observe()
    elsewhere = [Outcome(plant.now - age, plant.now - age, "failed", "http://gone") for age in range(1, 90)]
    plant.decide(replace(seen, outcomes=[*seen.outcomes, *elsewhere]))
    assert results(plant.state) == [Result.ROLLED_BACK] and "had been met" in plant.state.message


def test_a_trial_is_judged_on_whole_requests():
    plant = trying(Knobs(8, 64, 64), replace(CRAMPED, slo=Slo(95, {Target.LATENCY: 600})), rate=1.2)
    waiting = [Outcome(plant.now + 1, engine=URL, dispatch=plant.now + 1)]
    for _ in range(100):
        plant.advance(2)
        seen = plant.observe()
        plant.decide(replace(seen, outcomes=[*seen.outcomes, *waiting]))
    assert results(plant.state) == []
    assert results(plant.run(30, until=has_a_result)) == [Result.PROMOTED]


def test_with_several_replicas_one_is_tried_and_the_others_are_its_control():
    plant = trying(Knobs(8, 64, 64), CRAMPED, rate=3.6, replicas=3)
    assert sorted(each.lease or "" for each in plant.observe().replicas) == ["", "", "trial-1"]
    state = plant.run(900, until=has_a_result)
    assert results(state) == [Result.PROMOTED] and plant.applied == [state.knobs] * 3


def test_when_every_trial_fails_it_backs_off_and_says_why():
    plant = Plant(POOR, clients=16)
    plant.drops = lambda knobs, request: knobs != POOR.start and request.id % 2
    state = plant.run(900, until=lambda state: state.phase is Phase.BACKING_OFF)
    assert "3 trials in a row were not promoted" in state.message and "were lost" in state.message
    assert plant.run(100).trials_run == 3


def test_an_engine_that_refuses_every_trial_is_not_asked_for_ever():
    plant = Plant(POOR, clients=16)
    plant.engines[0].set_knobs = lambda action: None
    state = plant.run(400, until=lambda state: state.phase is Phase.BACKING_OFF)
    assert state.trials_run == 3 and "the engine refused its knobs" in state.message


def test_a_search_that_dies_is_asked_for_again(monkeypatch):
    plant = Plant(POOR, clients=16)
    with monkeypatch.context() as dying:
        dying.setattr("concurrent.futures.Future.exception", lambda _: MemoryError())
        assert plant.run(80).forecast is None
    assert plant.run(120, until=lambda state: state.trial).trial


@pytest.mark.parametrize("missing", [{"outcomes": None}, {"replicas": []}])
def test_missing_data_starts_nothing(missing):
    plant = about_to_search(rate=2.3)
    assert plant.decide(replace(plant.observe(), **missing), Findings([], BETTER)) == []
    assert plant.state.phase is Phase.WAITING


def test_idleness_starts_nothing():
    state = Plant(POOR, clients=0).run(100)
    assert (state.phase, state.trials_run) == (Phase.OBSERVING, 0)


@pytest.mark.parametrize(
    ("disturb", "reason"),
    [
        (lambda seen: replace(seen, outcomes=None), "the gateway stopped answering"),
        (lambda seen: replace(seen, members=frozenset(["another"])), "its replica was removed"),
        (lambda seen: replace(seen, replicas=[replace(seen.replicas[0], lease=None)]), "its lease ended"),
    ],
)
def test_a_disturbed_trial_is_voided_and_the_last_good_knobs_return(disturb, reason):
    plant = trying()
    assert plant.decide(disturb(plant.observe())) == [SetKnobs(URL, POOR.start)]
    assert (results(plant.state), reason in plant.state.message) == ([Result.VOIDED], True)
    assert plant.state.failures == 0


def test_one_slow_answer_is_no_crash_but_a_long_silence_is():
    plant = trying()
    plant.run(4)
    plant.now += 99
    for seconds, expected in ((2, []), (20, [Result.CRASHED])):
        for _ in range(seconds // 2):
            plant.now += 2
            plant.decide(Observation(frozenset([NAME]), [], []))
        assert results(plant.state) == expected


def test_a_trial_runs_on_one_replica_and_a_newcomer_gets_the_promoted_knobs():
    plant = about_to_search(rate=2.3)
    seen = plant.observe()
    newcomer = replace(seen.replicas[0], name="new", url="http://new", knobs=Knobs(), steps=[])
    both = Observation(frozenset([NAME, "new"]), [*seen.replicas, newcomer], seen.outcomes)
    _, actions = decide(plant.state, both, plant.now, POOR, advice=Findings([], BETTER))
    assert actions == [SetKnobs(URL, BETTER, "trial-1"), SetKnobs("http://new", POOR.start)]


def test_an_edit_voids_the_trial():
    plant = trying()
    plant.policy = replace(POOR, mode=Mode.DISABLED)
    state = plant.run(2)
    assert (results(state), state.phase) == ([Result.VOIDED], Phase.DISABLED)
    assert plant.engines[0].knobs == POOR.start


def test_the_history_is_bounded():
    plant = trying()
    running = plant.state.trial
    for _ in range(3 * MOST_TRIALS_KEPT):
        plant.state = plant.state.model_copy(update={"trial": running})
        plant.decide(replace(plant.observe(), outcomes=None))
    assert len(plant.state.trials) == MOST_TRIALS_KEPT
