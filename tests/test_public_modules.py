"""A program that uses only the modules that docs/architecture.md lists, on files that a release wrote."""

import json

from setpoint_operator.manifest import read_manifest
from setpoint_operator.spec import SloSpec
from setpoint_tuner.controller import decide, describe, follow_spec, pause
from setpoint_tuner.observation import Observation
from setpoint_tuner.planning import Planner
from setpoint_tuner.profiles import load_profile
from setpoint_tuner.state import Phase, TunerState
from setpoint_tuner.traces import read_trace
from setpoint_tuner.twin.capacity import capacity
from setpoint_tuner.twin.replay import Replayer
from setpoint_tuner.workload import Workload
from testkit.processes import ROOT

FIXTURES = ROOT / "tests/fixtures"
POLICY = read_manifest(ROOT / "examples/chat.yaml").spec.policy()


def test_it_reads_a_manifest_a_profile_and_a_trace_replays_it_and_plans():
    profile, trace = load_profile(FIXTURES / "profile-v1.json"), read_trace(FIXTURES / "trace-519f385.jsonl")
    replayer = Replayer(profile.config, profile.cost, Workload(trace.requests))
    assert capacity(replayer, POLICY.start, SloSpec().as_slo()) > 0
    plan = Planner(profile, profile.config, POLICY).plan(trace, 10, lambda: None)
    assert (
        plan.requests == len(trace.requests)
        and plan.best.tokens_per_second >= plan.start.tokens_per_second > 0
    )


def test_it_carries_a_stored_tuner_on():
    stored = json.loads((FIXTURES / "state-v1.json").read_text())["resource"]["status"]["tuning"]
    state = pause(follow_spec(TunerState.model_validate(stored), POLICY, now=0), "Asleep.", now=0)
    state, actions = decide(state, Observation(frozenset(), [], None), 0, POLICY)
    assert (state.phase, actions) == (Phase.WAITING, [])
    assert len(state.trials) == len(stored["trials"]) and state.trials[0].reason in describe(state.trials[0])
