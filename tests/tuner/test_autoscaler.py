from dataclasses import replace

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.records import StepRecord
from setpoint_tuner.observation import Observation, Outcome, Replica
from setpoint_tuner.scaling.autoscaler import ScalingPolicy, ScalingState, scale, start
from setpoint_tuner.slo import Slo, Target
from tests.support.scheduling import make_scheduler

CONFIG = make_scheduler().config
SLO = Slo(95, {Target.LATENCY: 8})
POLICY = ScalingPolicy(0, 8, slo=SLO)
PASS_SECONDS = 5


class Fleet:
    """Replicas that share `running` requests evenly. Each request gets a token a second."""

    def __init__(self, replicas, policy=POLICY):
        self.now, self.policy = 1e9, policy
        self.state = start(replicas, self.now)
        self.counts = [replicas]

    def run(self, seconds, running=0, *, capacity=None, edit=lambda seen: seen, **traffic):
        for _ in range(seconds // PASS_SECONDS):
            self.now += PASS_SECONDS
            saved = ScalingState.model_validate_json(self.state.model_dump_json())
            self.state = scale(
                saved, edit(self._observe(running, **traffic)), self.now, self.policy, capacity
            )
            if self.state.replicas != self.counts[-1]:
                self.counts.append(self.state.replicas)
        return self.state.replicas

    def _observe(self, running, *, seqs=10, loading=0, lease=None, latency=2, shed_every=None, counted=True):
        serving = self.state.replicas - loading
        share = min(seqs, running / max(1, serving))
        steps = [
            StepRecord(self.now - age, 10, 0, round(50 * share), 0, 0, 10 * share, 0, 0, share, 0, 0, ())
            for age in range(70 if running else 0, 0, -10)
        ]
        replicas = [Replica(f"e{i}", "", "", CONFIG, Knobs(seqs), 0, 0, lease, steps) for i in range(serving)]
        outcomes = []
        for age in range(1, 31 if running else 0):
            arrival, took = self.now - age, latency if age % 4 else 2
            if shed_every and age % shed_every == 0:
                outcomes.append(Outcome(arrival, arrival, "shed", counted=counted))
            else:
                end = (arrival + took, "ok") if took < age else ()
                outcomes.append(Outcome(arrival, *end, dispatch=arrival, counted=counted))
        return Observation(frozenset(f"e{i}" for i in range(self.state.replicas)), replicas, outcomes)


def test_it_follows_occupancy_up_and_then_holds_still():
    fleet = Fleet(1)
    assert fleet.run(1800, 30) == 4
    assert fleet.counts == sorted(fleet.counts)


def test_shedding_scales_up_at_once_and_in_proportion():
    fleet = Fleet(2)
    assert fleet.run(15, 20, shed_every=2) == 4


def test_a_backlog_from_before_the_last_change_still_counts():
    fleet = Fleet(1)
    backlog = [Outcome(fleet.now - 60)] * 20
    assert fleet.run(15, 10, edit=lambda seen: replace(seen, outcomes=[*seen.outcomes, *backlog])) == 3


def test_replicas_that_are_still_loading_are_not_asked_for_twice():
    fleet = Fleet(4)
    assert fleet.run(600, 20, shed_every=3, loading=2) == 4


def test_it_goes_down_slowly_and_a_burst_starts_the_wait_again():
    fleet = Fleet(4)
    assert fleet.run(150, 5) == 4
    assert fleet.run(10, 32) == 4
    assert fleet.run(100, 5) == 4
    assert fleet.run(100, 5) == 1
    assert fleet.counts == [4, 1]


def test_idle_goes_to_zero_and_a_waiting_request_wakes_it():
    fleet = Fleet(1)
    assert fleet.run(290) == 1
    assert fleet.run(600) == 0
    refused = Outcome(fleet.now, fleet.now, "rejected")
    assert fleet.run(5, edit=lambda seen: replace(seen, outcomes=[refused])) == 0
    assert fleet.run(5, edit=lambda seen: replace(seen, outcomes=[Outcome(fleet.now, counted=False)])) == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda seen: replace(seen, outcomes=None),
        lambda seen: replace(seen, replicas=seen.replicas[1:]),
        lambda seen: replace(seen, replicas=[]),
    ],
)
def test_missing_data_scales_nothing_down(edit):
    assert Fleet(3).run(900, edit=edit) == 3


def test_the_bounds_hold_even_with_no_data():
    blind = {"edit": lambda seen: replace(seen, outcomes=None)}
    assert Fleet(12).run(5, **blind) == 8
    assert Fleet(0, replace(POLICY, min_replicas=2)).run(5, **blind) == 2
    assert Fleet(3, replace(POLICY, min_replicas=2)).run(900) == 2


def test_batch_work_and_knobs_on_trial_add_no_replica():
    assert Fleet(1).run(300, 50, counted=False, shed_every=2) == 1
    assert Fleet(1).run(300, 50, lease="trial-1") == 1


def test_a_trusted_capacity_adds_replicas_that_occupancy_would_not_and_lets_batches_fill_further():
    assert Fleet(2).run(600, 8) == 2
    assert Fleet(2).run(600, 8, capacity=2) == 4
    assert Fleet(2).run(600, 8, capacity=20) == 1


def test_a_load_that_missed_the_slo_is_not_tried_again_until_the_knobs_are_better():
    fleet = Fleet(1)
    fleet.run(35, 4)
    assert fleet.run(5, 4, latency=9) == 2
    assert fleet.run(900, 4) == 2
    assert fleet.run(300, 4, seqs=12) == 1


def test_an_slo_that_no_request_can_meet_adds_no_replica():
    assert Fleet(1, replace(POLICY, slo=Slo(95, {Target.LATENCY: 1}))).run(600, 4) == 1
