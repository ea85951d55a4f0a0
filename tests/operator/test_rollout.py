"""A rollout's decisions, a pass at a time, with the status saved and read back between passes."""

from dataclasses import replace

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.control.events import events
from setpoint_operator.control.plan import plan_pass
from setpoint_operator.control.rollout import steps
from setpoint_operator.control.rollout.canary import Arms
from setpoint_operator.control.workloads import Member, Workloads
from setpoint_operator.manifest import parse_spec
from setpoint_operator.status import Status
from setpoint_tuner.observation import Outcome
from setpoint_tuner.slo import Slo
from testkit.simulation import canaries

OLD = {
    "model": "org/old",
    "slo": {"latency": "2s"},
    "engine": {"maxNumSeqs": 8},
    "rollout": {"canary": {"percent": 10}},
}
NEW = OLD | {"model": "org/new", "engine": {"maxNumSeqs": 16}}
ENGINE, CHECK, CANARY = (Member(name, f"http://{name}", True) for name in ("engine", "check", "canary"))


class Rig:
    def __init__(self, fields=OLD):
        self.status, self.now, self.events = Status(), 2e9, []
        self.step(fields, commits={"engine": "aaa"})

    def step(self, fields, *, engines=(ENGINE,), checks=(), canaries=(), seconds=2, **found):
        self.now, spec = self.now + seconds, parse_spec(fields)
        plan = plan_pass(spec, self.status, self.now)
        workloads = Workloads("", "", engines, [], checks=checks, canaries=canaries)
        state = steps.advance(plan.revisions, spec, steps.Progress(workloads, **found), self.now)
        saved = Status(rollout=state, tuning=plan.tuner, ready_replicas=sum(each.ready for each in engines))
        self.events += [each.reason for each in events(self.status, saved, plan)]
        self.status = Status.model_validate(saved.as_json())
        self.plan = plan_pass(spec, self.status, self.now)
        return state.candidate and state.candidate.stage

    def start_canary(self, fields=NEW):
        assert self.step(fields, checks=[CHECK], commits={"check": "bbb"}) == "Canary"

    def serve(self, fields=NEW, *, seconds=100, **canarys):
        def requests(count, latency=0.5, ending="ok"):
            arrivals = (self.now + seconds * index / count for index in range(count))
            return [Outcome(at, at + latency, ending) for at in arrivals]

        return self.step(
            fields, canaries=[CANARY], arms=Arms(requests(80, **canarys), requests(700)), seconds=seconds + 9
        )


def test_nothing_is_replaced_while_the_check_fails():
    rig, fields = Rig(), NEW | {"rollout": {"maxSurge": 0, "maxUnavailable": 1}, "replicas": 3}
    assert rig.step(fields, checks=[Member("check", None, False, problem="no such model")]) == "Checking"
    assert rig.status.rollout.candidate.problem == "check: no such model"
    assert (rig.plan.stable.model, rig.plan.stable.replicas, rig.plan.rollout.commit) == ("org/old", 3, "aaa")
    assert (
        rig.step(fields, checks=[replace(CHECK, is_current=False)], commits={"check": "stale"}) == "Checking"
    )
    assert rig.step(fields, checks=[CHECK], commits={"check": "bbb"}) == "Replacing"
    assert (rig.plan.stable.model, rig.plan.rollout.commit, rig.plan.rollout.check) == (
        "org/new",
        "bbb",
        None,
    )
    assert rig.step(fields, engines=[replace(ENGINE, is_current=False)] * 3) == "Replacing"
    assert rig.step(fields, engines=[ENGINE] * 3) is None
    assert rig.events == ["RolloutStarted", "CheckPassed", "ReplacingEngines", "RolloutComplete"]


def test_a_first_revision_that_never_served_is_just_replaced_and_live_fields_start_nothing():
    rig = Rig()
    assert (
        rig.step(
            OLD | {"replicas": 4, "engine": {"maxNumSeqs": 2}, "adapters": [{"name": "a", "model": "/a"}]}
        )
        is None
    )
    rig.status = Status()
    rig.step(OLD, engines=[])
    assert rig.step(NEW, engines=[]) is None and rig.plan.stable.model == "org/new"


def test_a_good_canary_is_promoted_with_its_own_knobs_and_under_the_name_that_clients_know():
    rig = Rig()
    rig.start_canary()
    canary = rig.plan.rollout.canary
    assert (
        canary.spec.served_name,
        canary.commit,
        canary.knobs.max_num_seqs,
        rig.plan.knobs.max_num_seqs,
    ) == ("org/old", "bbb", 16, 8)
    assert rig.step(NEW, canaries=[CANARY], seconds=900) == rig.serve(seconds=20) == "Canary"
    assert rig.serve() == "Replacing" and rig.plan.knobs.max_num_seqs == 16
    assert [each.result for each in rig.status.rollout.history] == ["Promoted"]
    assert rig.events == [
        "RolloutStarted",
        "CheckPassed",
        "CanaryStarted",
        "CanaryPromoted",
        "ReplacingEngines",
    ]


@pytest.mark.parametrize(
    ("harm", "evidence"),
    [
        (lambda rig: rig.serve(latency=3), "p95 latency 3s"),
        (lambda rig: rig.serve(ending="failed"), "100% of its requests were lost"),
        (
            lambda rig: rig.step(NEW, canaries=[Member("canary", None, False, problem="OOMKilled")]),
            "OOMKilled",
        ),
        (lambda rig: rig.step(NEW) and rig.step(NEW, seconds=1900), "wasn't ready within 30m"),
        (lambda rig: rig.step(NEW, canaries=[CANARY], broken_adapter="adapter legal fails"), "adapter legal"),
    ],
    ids=["slow", "failing", "crashing", "hung", "adapter"],
)
def test_a_bad_canary_stays_back_with_the_evidence_until_the_spec_changes(harm, evidence):
    rig = Rig()
    rig.status = rig.status.model_copy(
        update={"tuning": rig.status.tuning.model_copy(update={"knobs": Knobs(5)})}
    )
    rig.start_canary()
    assert harm(rig) == "RolledBack" and evidence in rig.status.rollout.candidate.message
    assert rig.step(NEW | {"replicas": 2}, seconds=9999) == "RolledBack"
    assert (rig.plan.stable.model, rig.plan.knobs, rig.plan.rollout.canary) == ("org/old", Knobs(5), None)
    assert rig.step(NEW | {"slo": {"latency": "9s"}}) == "Checking"
    assert rig.step(OLD) is None and rig.plan.knobs == Knobs(5)
    assert rig.events[-3:] == ["CanaryStarted", "RolloutStarted", "RolloutCancelled"]


def test_the_canary_serves_on_where_old_engines_stop_first():
    named = {"servedModelName": "chat", "rollout": {"canary": {}, "maxSurge": 0, "maxUnavailable": 1}}
    rig = Rig(OLD | named)
    rig.start_canary(NEW | named)
    assert rig.serve(NEW | named) == "Replacing" and rig.plan.rollout.canary
    assert rig.step(NEW | named) is None and not rig.plan.rollout.canary


def test_the_commit_stays_until_the_model_changes_and_engines_on_another_are_restarted():
    rig, shorter = Rig(), OLD | {"engine": {"maxModelLen": 99}}
    rig.step(shorter)
    assert rig.plan.rollout.check.source.revision == "aaa"
    rig.step(OLD, engines=[ENGINE, Member("late", None, True)], commits={"engine": "aaa", "late": "newer"})
    assert rig.plan.stable.pod.annotations == {"setpoint.dev/commit": "aaa"} and "CommitPinned" in rig.events
    assert rig.step(OLD) is None


def test_vllm_is_restarted_for_its_first_adapter_and_not_for_its_last():
    plain, adapters = {"model": "m", "runtime": "vllm"}, {"adapters": [{"name": "a", "model": "/a"}]}
    assert Rig(plain).step(plain | adapters) == "Replacing"
    rig = Rig(plain | {"adapters": []})
    assert rig.step(plain | adapters) is rig.step(plain) is None and rig.plan.stable.adapters == []


def test_a_small_share_is_remembered_past_the_monitors_window():
    outcomes = [Outcome(at, at + 1, "ok", "stable" if at % 100 else "canary") for at in range(1, 7001)]
    arms = Arms()
    for end in range(500, 7001, 500):
        arms = arms.updated(outcomes[max(0, end - 1000) : end], {"canary"}, {"stable"}, since=150)
    assert [each.arrival for each in arms.canary] == list(range(200, 7001, 100))


@pytest.mark.parametrize(
    ("shares", "slo", "promoted"),
    [
        ((0.15, 0.001), canaries.SLO, range(3)),
        ((0.02, 0.02), canaries.SLO, range(45, 51)),
        ((0.02, 0.02), Slo(), range(45, 51)),
        ((0.9, 0.9), canaries.SLO, range(45, 51)),
    ],
    ids=["three times its allowance", "equal", "equal, with no SLO", "equal, and both miss"],
)
def test_of_fifty_canaries_the_good_are_promoted_and_the_bad_are_not(shares, slo, promoted):
    assert [canaries.outcome(shares, seed, slo) for seed in range(50)].count("promoted") in promoted


def test_a_request_that_a_canary_had_no_room_for_counts_against_it():
    rig = Rig()
    rig.start_canary()
    served = [
        Outcome(
            rig.now + at, rig.now + at + 0.5, "ok", "stable" if at % 10 else "canary", diverted=at % 20 == 1
        )
        for at in range(1000)
    ]
    arms = Arms().updated(served, {"canary"}, {"stable"}, since=rig.now)
    assert rig.step(NEW, canaries=[CANARY], arms=arms, seconds=1001) == "RolledBack"
    assert "50 turned away" in rig.status.rollout.candidate.message


@pytest.mark.parametrize(("latency", "stage"), [(0.5, "Replacing"), (0.2, "Replacing"), (1.5, "RolledBack")])
def test_where_every_request_misses_the_target_a_canary_is_held_to_the_stable_engines(latency, stage):
    slo = {"slo": {"latency": "100ms"}}
    rig = Rig(OLD | slo)
    rig.start_canary(NEW | slo)
    assert rig.serve(NEW | slo, latency=latency) == stage


def test_a_canary_with_enough_requests_says_why_it_still_waits():
    rig = Rig()
    rig.start_canary()
    stable = [Outcome(rig.now + at, rig.now + at + 0.5, "ok") for at in range(100)]
    canary = [replace(each, end=each.end + 2) for each in stable[:18]] + stable[18:]
    assert rig.step(NEW, canaries=[CANARY], arms=Arms(canary, stable), seconds=109) == "Canary"
    message = rig.status.rollout.candidate.message
    assert "not yet beyond chance" in message and "p95 latency 2.5s" in message


@pytest.mark.parametrize(("gpus", "stage"), [(1, "Replacing"), (0, "Checking")])
def test_a_check_that_no_node_takes_holds_up_no_rollout_on_gpus(gpus, stage):
    rig, fields = Rig(), NEW | {"rollout": {}, "resources": {"limits": {"nvidia.com/gpu": gpus}}}
    unplaced = Member("check", None, False, problem="it can't be scheduled", awaits_node=True)
    assert rig.step(fields, checks=[unplaced]) == "Checking"
    assert rig.step(fields, checks=[unplaced], seconds=60) == stage
    assert ("CheckSkipped" in rig.events, "CheckPassed" in rig.events) == (bool(gpus), False)


@pytest.mark.parametrize(
    ("fields", "commit"), [(OLD, "aaa"), (OLD | {"engine": {"maxModelLen": 64}}, "aaa"), (NEW, None)]
)
def test_a_new_up_keeps_the_commit_of_the_same_model(fields, commit):
    spec = parse_spec(fields)
    status = Status(rollout=steps.resumed(Rig().status.rollout, spec))
    assert plan_pass(spec, status, 0).rollout.commit == commit
