"""The twin and the whole tuner, on a simulated engine that speculates."""

from dataclasses import replace

import numpy as np
import pytest

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import Result
from setpoint_tuner.twin.calibration import Calibration
from setpoint_tuner.twin.cost import CostModel
from setpoint_tuner.twin.drafting import Drafting, DraftSample
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.twin.window import latest_traffic
from testkit.simulation.engine import Drafter
from testkit.simulation.plant import Plant

# Rows are nearly free up to 8, as on a CPU whose step reads all the weights.
COST = CostModel(0.1, 0.001, ((8, 0.01),), noise=0.03)


def plant_of(drafts, drafter, clients):
    """Only the length of drafts may move, and not far, which keeps a search short."""
    others = {knob: knob.default for knob in Knobs()}
    policy = Policy(
        slo=Slo(95, {Target.LATENCY: 60}),
        given={Knob.SPECULATION: drafts},
        lowest=others,
        highest=others | {Knob.SPECULATION: max(2, drafts)},
        defaults=Knobs(num_speculative_tokens=4),
    )
    return Plant(policy, clients=clients, outputs=(16, 32), clock=COST, drafter=drafter)


def rate_of(plant, seconds):
    before = len(plant.ended)
    plant.advance(seconds)
    return sum(each.output_tokens for each in plant.ended[before:]) / seconds


def measured(plant, calibration):
    calibration.observe(replicas := plant.observe().replicas)
    return calibration.measurements(replicas)


@pytest.mark.parametrize("clients", [1, 6])
def test_from_one_length_of_draft_the_twin_predicts_the_others(clients):
    drafter, calibration = Drafter(0.7, 0.005), Calibration()
    plant = plant_of(4, drafter, clients)
    for _ in range(3):
        plant.advance(80)
        drafting = measured(plant, calibration).drafting
    workload = latest_traffic(plant.observe().requests, 1)
    replayer = Replayer(plant.config, COST, workload, drafting)
    for drafts in (0, 1, 4, 6):
        predicted = replayer.replay(Knobs(num_speculative_tokens=drafts), Slo()).tokens_per_second
        assert predicted == pytest.approx(rate_of(plant_of(drafts, drafter, clients), 300), rel=0.1)


@pytest.mark.parametrize(
    ("drafter", "clients"),
    [(Drafter(0.7, 0.005), 16), (Drafter(0.05, 0.02), 1)],
    ids=["saturated", "poor drafts"],
)
def test_the_tuner_turns_off_drafts_that_do_not_pay(drafter, clients):
    plant = plant_of(2, drafter, clients)
    assert plant.run(2000, until=lambda state: not state.knobs[Knob.SPECULATION]).knobs == Knobs(
        num_speculative_tokens=0
    )


def test_the_tuner_turns_on_drafts_that_pay():
    plant = plant_of(0, Drafter(0.85), clients=1)
    without = rate_of(plant, 100)
    state = plant.run(2000, until=lambda state: state.knobs[Knob.SPECULATION])
    assert state.knobs[Knob.SPECULATION] == 2 and rate_of(plant, 100) > 2 * without


def test_a_hope_that_a_trial_disproves_is_not_promoted():
    plant = plant_of(0, Drafter(0.05, 0.02), clients=1)
    state = plant.run(2000, until=lambda state: state.trials)
    (trial,) = state.trials
    assert trial.knobs[Knob.SPECULATION] and trial.result is not Result.PROMOTED
    assert state.knobs[Knob.SPECULATION] == 0


def test_acceptance_is_forgotten_after_an_hour_with_no_drafts():
    plant, calibration = plant_of(4, Drafter(0.1), clients=1), Calibration()
    plant.advance(20)
    samples = measured(plant, calibration).drafting.samples
    (replica,) = plant.observe().replicas
    for later, kept in ((1800, samples), (3700, [])):
        steps = [replace(step, start=step.start + later, drafts=None) for step in replica.steps]
        calibration.observe(replicas := [replace(replica, steps=steps)])
        assert calibration.measurements(replicas).drafting.samples[: len(samples)] == kept


def test_worlds_agree_on_what_drafting_costs_though_a_prompt_is_read_a_sample_later():
    prompt = DraftSample(0, [10], [10], [2], seconds=0, own_seconds=30)
    reading = DraftSample(5, [10], [10], [9], seconds=2, own_seconds=1)
    rng = np.random.default_rng(0)
    worlds = [Drafting([prompt, reading]).resampled(rng) for _ in range(20)]
    assert len({each.accepted[0] for each in worlds}) == 3
    assert {each.cost_share for each in worlds} == {2 / 31}
