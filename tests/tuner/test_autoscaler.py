"""The sizing law, on made-up observations. The control scenarios run it with everything else."""

from dataclasses import replace

import numpy as np
import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.records import StepRecord
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.forecast import Forecast, Gain, Range
from setpoint_tuner.observation import Observation, Outcome, Replica
from setpoint_tuner.scaling.autoscaler import ScalingPolicy, ScalingState, scale, start
from setpoint_tuner.slo import Slo, Target
from tests.support.scheduling import make_scheduler

CONFIG = make_scheduler().config
SLO, POLICY = Slo(95, {Target.LATENCY: 8}), ScalingPolicy(0, 16)
PASS_SECONDS, PROMPT, TOKENS = 10, 5, 10


def predicting(requests_per_second, **fields):
    each = requests_per_second * TOKENS
    known = {"capacity_range": Range.of([each]), "by_replicas": {1: each}, "tokens_per_request": TOKENS}
    return Forecast(time=0, requests=600, trusted=True, step_error=0, offered=0, **known, **fields)


class Fleet:
    """Requests come like clockwork. Each replica serves up to `limit` a second, and the rest are shed."""

    def __init__(self, replicas, policy=POLICY, *, slo=SLO, limit=2, start_seconds=0):
        self.now, self.policy, self.slo = 1e9, policy, slo
        self.limit, self.start_seconds = limit, start_seconds
        self.state, self.counts = start(replicas, self.now), [replicas]
        self.ready_at, self.outcomes, self.steps, self.owed = [0] * replicas, [], [], 0

    def run(
        self, seconds, rate=0, forecast=None, *, gain=None, lease=None, edit=lambda seen: seen, **traffic
    ):
        """`rate` may be a pair, for a ramp."""
        for each in np.linspace(*np.broadcast_to(rate, 2), seconds // PASS_SECONDS):
            serving = [f"e{index}" for index, at in enumerate(self.ready_at) if at <= self.now]
            self._serve(each, serving, **traffic)
            replicas = [Replica(n, n, "", CONFIG, Knobs(10), 0, 0, lease, self.steps) for n in serving]
            members = frozenset(f"e{index}" for index in range(len(self.ready_at)))
            observation = Observation(members, replicas, self.outcomes, starting=members - set(serving))
            saved = ScalingState.model_validate_json(self.state.model_dump_json())
            self.state = scale(
                saved, Assessment(edit(observation), self.slo, self.now), self.policy, forecast, gain
            )
            count = self.state.replicas
            self.ready_at = [*self.ready_at, *[self.now + self.start_seconds] * count][:count]
            self.counts += [count] * (count != self.counts[-1])
        return self.state.replicas

    def _serve(self, rate, serving, latency=2, counted=True):
        count, self.owed = divmod(self.owed + rate * PASS_SECONDS, 1)
        share = min(1, self.limit * len(serving) / rate) if count else 0
        for index in range(int(count)):
            at = self.now + PASS_SECONDS * index / count
            if int((index + 1) * share) > int(index * share):
                ends = {"end": at + latency, "ending": "ok", "prompt_tokens": PROMPT, "output_tokens": TOKENS}
                self.outcomes.append(Outcome(at, engine="e0", dispatch=at, counted=counted, **ends))
            else:
                self.outcomes.append(Outcome(at, at, "shed", counted=counted))
        for second in range(PASS_SECONDS * bool(share)):
            tokens = TOKENS * rate * share / len(serving)
            self.steps.append(StepRecord(self.now + second + 0.5, 1, 0, 0, 0, 0, tokens, 0, 0, 1, 0, 0, ()))
        self.now += PASS_SECONDS


def test_replicas_are_the_demand_over_what_one_is_predicted_to_give():
    fleet = Fleet(1, limit=99)
    assert fleet.run(600, 7, predicting(2)) == 4 and fleet.counts == [1, 4]
    assert fleet.state.reason == "7 requests/s arrive. A replica is predicted to serve 2."
    assert Fleet(1, replace(POLICY, target_occupancy=0.5), limit=99).run(100, 7, predicting(2)) == 7


@pytest.mark.parametrize(("times", "replicas"), [(1, 11), (1.1, 12), (2, 12)])
def test_what_promoted_knobs_gain_buys_room_before_it_saves_replicas(times, replicas):
    gain = Gain(time=0, tokens_per_second=Range.of([20]), capacity=Range.of([times]))
    assert Fleet(1, limit=99).run(300, 20, predicting(2), gain=gain) == replicas


def test_a_doubtful_capacity_neither_grows_a_fleet_nor_shrinks_it():
    doubtful = predicting(2).model_copy(update={"capacity_range": Range(mean=20, low=12, high=28)})
    assert [Fleet(count, limit=99).run(600, 7, doubtful) for count in (4, 5, 9)] == [4, 5, 5]


def test_with_no_twin_shedding_scales_up_at_once_by_all_that_was_asked_for():
    fleet = Fleet(2)
    assert fleet.run(20, 8) == 5 and "observed to serve" in fleet.state.reason


def test_replicas_that_are_busy_with_prompts_are_not_taken_for_slow_ones():
    def prefilling(seen):
        def as_prompts(step):
            return replace(step, prefill_tokens=step.sampled * PROMPT / TOKENS, sampled=step.sampled / 4)

        busy = [replace(each, steps=list(map(as_prompts, each.steps))) for each in seen.replicas]
        return replace(seen, replicas=busy)

    assert Fleet(2).run(20, 8, edit=prefilling) == Fleet(2).run(20, 8) == 5


def test_a_prediction_that_requests_contradict_gives_way_to_what_is_observed():
    assert Fleet(2).run(60, 8, predicting(50)) == 5


def test_with_no_twin_and_no_slo_it_goes_by_how_full_the_batches_are():
    assert Fleet(1, slo=Slo(), limit=99).run(300, 15) == 4
    assert Fleet(9, slo=Slo(), limit=99).run(300, 15) == 4


@pytest.mark.parametrize("forecast", [None, predicting(2)], ids=["observed", "predicted"])
def test_engines_that_are_starting_count(forecast):
    fleet = Fleet(2, start_seconds=300)
    fleet.run(600, 6.5, forecast)
    assert max(fleet.counts) == 4


def test_it_leads_a_ramp_by_the_start_up_time_that_it_has_measured():
    def after_a_ramp(start_seconds):
        fleet = Fleet(1, limit=99, start_seconds=start_seconds)
        fleet.run(1000, 3, predicting(2))
        assert fleet.state.start_seconds == pytest.approx(start_seconds, abs=PASS_SECONDS)
        return fleet.run(600, (3, 14), predicting(2))

    assert (after_a_ramp(20), after_a_ramp(300)) == (8, 11)


@pytest.mark.parametrize(("start_seconds", "held"), [(20, 120), (300, 450)])
def test_it_holds_on_for_longer_when_a_start_costs_more(start_seconds, held):
    fleet, forecast = Fleet(1, limit=99, start_seconds=start_seconds), predicting(2)
    assert fleet.run(400, 7, forecast) == 4
    assert fleet.run(held - 20, 1, forecast) == 4
    assert fleet.run(80, 1, forecast) == 1


def test_it_follows_a_steady_fall_without_waiting_out_a_start():
    fleet, forecast = Fleet(1, limit=99, start_seconds=300), predicting(2)
    assert fleet.run(900, 15, forecast) == 8
    assert fleet.run(600, (15, 3), forecast) == 3  # what the rate of two minutes before needs


def test_engines_that_never_get_room_hold_nothing_up():
    fleet = Fleet(2, start_seconds=1e9)
    assert fleet.run(120, 12, predicting(2)) == 7
    assert fleet.run(700, 0.1, predicting(2)) == 1
    assert fleet.run(320) == 0


def test_idle_goes_to_zero_and_a_waiting_request_wakes_it():
    fleet = Fleet(1)
    assert fleet.run(290) == 1
    assert fleet.run(600, edit=lambda seen: replace(seen, can_hold=False)) == 1
    assert fleet.run(600) == 0
    refused = Outcome(fleet.now, fleet.now, "rejected")
    assert fleet.run(10, edit=lambda seen: replace(seen, outcomes=[refused])) == 0
    assert fleet.run(10, edit=lambda seen: replace(seen, outcomes=[Outcome(fleet.now, counted=False)])) == 1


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
    assert Fleet(20).run(10, **blind) == 16
    assert Fleet(0, replace(POLICY, min_replicas=2)).run(10, **blind) == 2
    assert Fleet(3, replace(POLICY, min_replicas=2)).run(900) == 2


def test_batch_work_and_knobs_on_trial_add_no_replica():
    assert Fleet(1).run(300, 8, counted=False) == 1
    assert Fleet(1).run(300, 8, lease="trial-1") == 1
    assert Fleet(1).run(300, 2, predicting(4), lease="trial-1", latency=9) == 1


def test_a_target_that_a_lone_request_misses_adds_no_replica_and_is_named():
    fleet = Fleet(2)
    assert fleet.run(600, 3, predicting(4, out_of_reach=[Target.LATENCY]), latency=9) == 1
    assert max(fleet.counts) == 2 and "More replicas can't meet latency" in fleet.state.reason
