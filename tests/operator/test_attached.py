"""An LLMTuner's loop, on a virtual clock."""

import asyncio
import math
from dataclasses import replace

import pytest

from setpoint_operator.control.attached.claims import CLAIM_SECONDS
from setpoint_operator.control.events import events
from setpoint_operator.local.narration import Narrator
from setpoint_operator.status import TunerStatus
from setpoint_tuner.scaling import autoscaler
from setpoint_tuner.slo import Verdict
from setpoint_tuner.state import Result
from testkit.simulation.attached import ROOMY, Fleet, Network, Router
from testkit.simulation.clock import run_virtually

SLO, POOR = {"slo": {"timeToFirstToken": "500ms"}}, replace(ROOMY, max_num_seqs=2)
WATCH, APPLY = (SLO | {"tuning": {"mode": mode}} for mode in ("Disabled", "Apply"))


def watched(router, *phases, knobs=(ROOMY, ROOMY), **options):
    """Each phase is a rate and its seconds. The twin is left out."""

    async def watch():
        tuner = (fleet := Fleet(router, knobs)).tuner()
        tuner._advisor = None
        return [await fleet.serve(tuner, WATCH, *each, **options) for each in phases]

    return run_virtually(watch())


@pytest.mark.parametrize(("rate", "is_regular"), [(1, False), (4, False), (15, False), (4, True)])
def test_with_no_limit_in_the_way_the_verdict_is_met_and_says_whose_it_is(rate, is_regular):
    (passes,) = watched(Router(), (rate, 60 + 200 / rate), is_regular=is_regular)
    verdicts = [status.slo.verdict for status, _ in passes[-15:]]
    assert verdicts.count(Verdict.MET) >= 13
    assert (
        passes[-1][0].slo.seen_by == "Engines"
        and "what the engines see" in passes[-1][0].condition("SLOMet").message
    )


@pytest.mark.parametrize(
    ("limit", "queue", "rate", "seats"),
    [(1, 8, 4, 256), (2, 0, 4, 256), (2, 100, 6, 256), (4, 4, 12, 256), (4, 4, 12, 4), (12, 0, 28, 256)],
)
def test_it_is_never_met_while_a_router_queues_or_sheds(limit, queue, rate, seats):
    knobs = (replace(ROOMY, max_num_seqs=seats),) * 2
    _, crowded = watched(Router(limit, queue), (rate / 10, 1000 / rate), (rate, 90), knobs=knobs)
    shown_after = 3 if queue else 15  # passes. What is shed leaves only a statistical trace.
    suffering = [status for status, missed in crowded[shown_after:] if missed > 0.05]
    assert len(suffering) > 20 and all(each.slo.verdict is not Verdict.MET for each in suffering)
    assert (
        suffering[-1].condition("SLOMet").reason == "MayQueueUpstream" and suffering[-1].wanted_replicas >= 2
    )


def test_up_and_events_tell_the_count_that_the_status_holds_while_demand_is_hidden():
    status = TunerStatus(autoscaling=autoscaler.start(1, now=0), wanted_replicas=2)
    Narrator((said := []).append).tell_of_tuner(status)
    assert said == ["Engines wanted: 2. The starting count."]
    for held, told in ((2, []), (3, ["To 2. The starting count."])):
        before = TunerStatus(autoscaling=autoscaler.start(held, now=0), wanted_replicas=held)
        assert [each.message for each in events(before, status, None)] == told


def test_a_backlog_in_the_engines_is_not_taken_for_a_replica_a_request():
    one_seat = (replace(ROOMY, max_num_seqs=1),) * 2
    rush, draining = watched(Router(), (4, 120), (0.05, 90), knobs=one_seat)
    assert max(status.queue.waiting for status, _ in rush) > 100
    assert 2 < max(status.wanted_replicas for status, _ in rush + draining) <= 12


def test_it_is_met_again_once_the_crowd_has_gone():
    *_, calm = watched(Router(6, 4), (20, 60), (3, 150))
    assert calm[-1][0].slo.verdict is Verdict.MET


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [{}, {"maxNumBatchedTokens": {"max": 1024}}])
def test_recommend_moves_no_knob_and_gives_flags(bounds):
    async def recommend():
        fleet, spec = Fleet(Router(), (POOR, POOR)), SLO | {"tuning": {"bounds": bounds}}
        passes = await fleet.serve(fleet.tuner(), spec, 3, 900, until=lambda each: each.tuning.patch)
        return fleet, passes[-1][0]

    fleet, status = run_virtually(recommend())
    assert [each.engine.in_force.revision for each in fleet.pods] == [0, 0]
    assert status.tuning.patch.startswith(f"--max-num-seqs={status.tuning.recommendation.max_num_seqs} ")
    assert status.tuning.recommendation.max_num_batched_tokens <= (1024 if bounds else math.inf)
    assert status.concurrency_per_replica == 2 and status.wanted_replicas > 2


@pytest.mark.slow
def test_apply_tunes_and_the_pods_go_back_to_their_flags_with_no_one_to_tell_them():
    async def tune():
        fleet = Fleet(Router(), (POOR, POOR))
        first, second = fleet.tuner(), fleet.tuner("second")
        passes = await fleet.serve(first, APPLY, 5, 900, until=lambda each: each.slo.verdict is Verdict.MET)
        assert passes[-1][0].slo.verdict is Verdict.MET and passes[-1][0].tuning.trials
        assert all(each.max_num_seqs > 2 for each in fleet.knobs)

        ((status, _),) = await fleet.serve(second, APPLY, 5, 1)
        assert status.condition("Stalled").status == "True"
        assert "claimed by first" in status.unattached_pods["pod-0"]
        await asyncio.sleep(CLAIM_SECONDS)
        assert fleet.knobs == [POOR, POOR]

    run_virtually(tune())


@pytest.mark.slow
def test_a_trial_that_the_router_steers_away_from_is_rolled_back():
    async def tune():
        fleet = Fleet(
            Router(shuns=lambda pod: pod.engine.in_force.lease), (replace(POOR, max_num_seqs=4),) * 3
        )
        passes = await fleet.serve(fleet.tuner(), APPLY, 3, 900, until=lambda each: each.tuning.trials)
        return passes[-1][0].tuning.trials[0]

    trial = run_virtually(tune())
    assert trial.result is Result.ROLLED_BACK and trial.ended - trial.started < 60


def test_pods_that_differ_keep_their_own_flags():
    async def tune():
        fleet = Fleet(Router(), (POOR, ROOMY))
        return fleet, (await fleet.serve(fleet.tuner(), APPLY, 3, 20))[-1][0]

    fleet, status = run_virtually(tune())
    assert [each.engine.in_force.revision for each in fleet.pods] == [0, 0]
    assert "differ in their model or their flags" in status.tuning.message


@pytest.mark.slow
def test_a_pod_that_does_not_answer_holds_back_trials_and_the_verdict():
    async def tune():
        fleet = Fleet(Router(), (POOR, POOR, POOR))
        answering = {each.url: each.answer for each in fleet.pods[:2]}
        fleet.network = Network(answering.get)
        return [status for status, _ in await fleet.serve(fleet.tuner(), APPLY, 7, 240)]

    statuses = run_virtually(tune())
    assert not any(each.tuning.trial or each.slo.verdict is Verdict.MET for each in statuses)
    assert "doesn't answer" in statuses[-1].unattached_pods["pod-2"]
