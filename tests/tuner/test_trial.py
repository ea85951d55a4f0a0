"""A trial beside one peer, whose requests the simulator has twice failed to predict."""

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.assessment import Assessment
from setpoint_tuner.deciding.trial import advance, baseline_of
from setpoint_tuner.observation import Observation, Outcome, Replica
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.state import ActiveTrial, Stage
from tests.support.scheduling import make_scheduler

SLO, KNOBS = Slo(95, {Target.LATENCY: 1}), Knobs(8, 64, 64)


def answers(engine, count, late_in_20):
    return [
        Outcome(at, at + (2 if at * 7 % 20 < late_in_20 else 0.5), "ok", engine, dispatch=at)
        for at in range(1, count + 1)
    ]


def after(count, late_in_20):
    config = make_scheduler().config
    tried, peer = (Replica(name, name, "", config, KNOBS, 0, 0, None, []) for name in ("tried", "peer"))
    outcomes = answers("tried", count, late_in_20) + answers("peer", count, 9)
    before = Assessment(Observation(frozenset(["tried"]), [tried], []), SLO, 0)
    fields = {"number": 1, "knobs": KNOBS, "replica": "tried", "instance": "", "started": 0, "stage_since": 0}
    trial = ActiveTrial(**fields, baseline=baseline_of(tried, before, SLO), reviews=2)
    replicas = [Replica("tried", "tried", "", config, KNOBS, 0, 0, trial.lease, []), peer]
    seen = Assessment(Observation(frozenset(["tried", "peer"]), replicas, outcomes), SLO, count + 5)
    return advance(trial, seen, None)


@pytest.mark.parametrize(
    ("count", "late_in_20", "stage", "is_borne_out"),
    [(100, 4, Stage.RUNNING, False), (400, 4, Stage.REVIEW, True), (400, 8, Stage.REVIEW, False)],
)
def test_its_last_review_waits_only_while_its_requests_may_yet_be_shown_better(
    count, late_in_20, stage, is_borne_out
):
    trial = after(count, late_in_20)
    assert (trial.stage, trial.is_borne_out) == (stage, is_borne_out)
