"""The live loop with its twin, on a simulated deployment."""

from dataclasses import replace

import pytest
import yaml

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Slo, Target, Verdict, judge
from setpoint_tuner.state import MOST_TRIALS_KEPT, Goal, Phase, Result
from setpoint_tuner.twin import questions
from simulation.plant import Plant

CRAMPED = Policy(
    slo=Slo(95, {Target.LATENCY: 6}), given={Knob.SEQUENCES: 2, Knob.BUDGET: 64}, hourly_price=3.6
)


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr(questions, "_SETTINGS", 16)
    monkeypatch.setattr(questions, "FEWEST_REPLAYED", 120)


def is_settled(state):
    return state.phase is Phase.SETTLED


def results(state):
    return [trial.result for trial in state.trials]


def test_it_finds_headroom_while_the_slo_is_met_and_never_breaks_it():
    plant = Plant(CRAMPED, rate=1.2, twin=True)
    state = plant.run(900, until=is_settled)
    assert is_settled(state) and state.knobs.max_num_seqs > 3
    first, forecast = state.trials[0], state.forecast
    assert (first.goal, first.result) == (Goal.CAPACITY, Result.PROMOTED) and first.prediction.gain > 1.2
    predicted, measured = first.prediction.at_this_load.seconds, first.measured.seconds
    assert predicted[Target.LATENCY] == pytest.approx(measured[Target.LATENCY], rel=0.4)
    assert judge(plant.ended, CRAMPED.slo, plant.now).verdict is Verdict.MET

    assert forecast.trusted and forecast.step_error < 0.1 and forecast.headroom > 0.5
    assert forecast.offered == pytest.approx(1.2 * 48, rel=0.2)
    assert forecast.cost_per_million_tokens == pytest.approx(1000 / forecast.offered, rel=0.01)
    assert max(forecast.explanation.effects, key=forecast.explanation.effects.get) is Knob.SEQUENCES

    later = plant.run(200)
    assert later.trials_run == state.trials_run and later.forecast.latency_error < 0.25
    full = later.model_copy(update={"trials": [first] * MOST_TRIALS_KEPT})
    assert len(full.model_dump_json()) < 28_000


def test_it_starts_again_when_the_traffic_changes():
    plant = Plant(replace(CRAMPED, slo=Slo(95, {Target.INTER_TOKEN: 0.3}), given={}), clients=6, twin=True)
    assert plant.run(400, until=is_settled).trials == []
    plant.prompts, plant.outputs = (300, 600), (12, 36)
    plant.run(600, until=lambda state: Result.PROMOTED in results(state))
    state = plant.run(600, until=is_settled)
    assert state.forecast.clients == 6 and state.forecast.headroom is None
    assert (
        min(state.knobs.max_num_batched_tokens, state.knobs.chunk_size) < 80
        and plant.verdict() is Verdict.MET
    )


def test_a_load_that_no_setting_can_take_is_said_to_need_replicas():
    state = Plant(replace(CRAMPED, given={}), rate=4.5, twin=True).run(900, until=is_settled)
    assert "No setting meets the SLO at this load. It needs 2 replicas" in state.message
    assert state.forecast.headroom < 0


def test_a_target_that_is_out_of_reach_is_named_and_the_other_is_still_tuned_for():
    policy = replace(CRAMPED, slo=Slo(95, {Target.LATENCY: 6, Target.INTER_TOKEN: 0.005}))
    state = Plant(policy, rate=1.2, twin=True).run(900, until=lambda state: "No setting" in state.message)
    assert "No setting can meet interTokenLatency" in state.message and state.knobs.max_num_seqs > 2


def test_recommend_gives_a_patch_and_changes_nothing():
    plant = Plant(replace(CRAMPED, mode=Mode.RECOMMEND), rate=1.2, twin=True)
    state = plant.run(300, until=lambda state: state.patch and state.forecast)
    assert yaml.safe_load(state.patch) == {"spec": {"engine": state.recommendation.by_name()}}
    assert (plant.applied, "times the capacity" in state.message) == ([], True)


def test_a_cost_that_the_twin_cannot_see_is_caught_in_the_trials_own_steps():
    plant = Plant(CRAMPED, rate=0.6, twin=True)
    plant.slowness = lambda now, knobs: 1 if knobs.max_num_seqs == 2 else 2.5
    state = plant.run(900, until=lambda state: state.trials)
    assert state.trials[0].result in (Result.NO_GAIN, Result.ROLLED_BACK) and state.knobs == CRAMPED.start


def test_with_several_replicas_one_is_tried_and_the_others_are_its_control():
    plant = Plant(CRAMPED, rate=3.6, replicas=3, twin=True)
    plant.run(900, until=lambda state: state.trial)
    assert sorted(engine.lease or "" for engine in plant.engines) == ["", "", "trial-1"]
    state = plant.run(900, until=lambda state: state.trials)
    assert results(state) == [Result.PROMOTED] and plant.applied == [state.knobs] * 3


def test_when_the_twin_fails_live_results_carry_on(monkeypatch):
    plant = Plant(replace(CRAMPED, given={Knob.SEQUENCES: 1, Knob.BUDGET: 32}), clients=16, twin=True)
    plant.advance(60)
    monkeypatch.setattr("concurrent.futures.Future.result", lambda _: 1 / 0)
    state = plant.run(200, until=lambda state: state.trials)
    assert (results(state), state.trials[0].prediction) == ([Result.PROMOTED], None)


def test_a_search_that_never_ends_does_not_hold_up_a_missed_slo(monkeypatch):
    monkeypatch.setattr("simulation.plant.SEARCH_SECONDS", 1e6)
    plant = Plant(replace(CRAMPED, given={Knob.SEQUENCES: 1, Knob.BUDGET: 32}), clients=16, twin=True)
    plant.advance(60)
    state = plant.run(400, until=lambda state: state.trials)
    assert (results(state), state.trials[0].prediction) == ([Result.PROMOTED], None)


def test_a_change_of_knobs_does_not_make_a_young_search_overdue(monkeypatch):
    monkeypatch.setattr("simulation.plant.SEARCH_SECONDS", 1e6)
    plant = Plant(CRAMPED, clients=16, twin=True)
    plant.advance(60)
    state = plant.run(20)
    edited = state.model_copy(update={"knobs": replace(state.knobs, max_num_seqs=3)})
    advice = plant.advisor.advise(edited, plant.observe(), plant.policy, plant.now)
    assert advice.is_searching and not advice.is_overdue
