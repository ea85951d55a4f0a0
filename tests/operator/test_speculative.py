"""`engine.speculative` adds a fifth knob, and without it nothing has one."""

import json

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.speculation import Method, Speculation
from setpoint_operator.control.workloads import live_variables
from setpoint_operator.manifest import parse_spec
from setpoint_operator.runtimes import policy_of, runtime_of
from setpoint_operator.status import EngineDefaults
from setpoint_tuner.controller import decide, follow_spec
from setpoint_tuner.observation import Observation, Replica
from setpoint_tuner.offline.report import render_report
from testkit.manifests import DRAFT, NGRAM
from tests.support.docs import parse_setpoint
from tests.support.scheduling import make_scheduler

FOUR = ["maxNumSeqs", "maxNumBatchedTokens", "chunkSize", "gpuMemoryUtilization"]


def spec_of(engine, **fields):
    return parse_spec({"model": "m", "engine": engine, "slo": {"latency": "9s"}} | fields)


def arguments_of(spec):
    return runtime_of(spec).arguments(spec, None, ())


def stored_knobs(policy):
    return json.loads(follow_spec(None, policy, 0).model_dump_json())["knobs"]


def test_the_knob_is_live_and_is_there_only_with_the_field():
    plain, drafting, off = (spec_of(each) for each in ({}, DRAFT, DRAFT | {"numSpeculativeTokens": 0}))
    assert list(stored_knobs(plain.policy())) == FOUR and "speculative" not in " ".join(arguments_of(plain))
    assert [stored_knobs(each.policy())["numSpeculativeTokens"] for each in (drafting, off)] == [4, 0]
    assert json.loads(live_variables(off, None)["SETPOINT_KNOBS"]) == {"numSpeculativeTokens": 0}
    assert arguments_of(drafting) == arguments_of(off)
    config = parse_setpoint(arguments_of(drafting))["speculative_config"]
    assert Speculation.parse(config) == Speculation(Method.DRAFT, "org/small")
    for spec, has_it in ((plain, False), (off, True)):
        policy = spec.policy()
        page = render_report("chat", "m", policy, follow_spec(None, policy, 0))
        assert [Knob.SPECULATION in each for each in (page, policy.as_patch(policy.start))] == [has_it] * 2


def test_in_a_rollout_each_engine_is_sent_the_knobs_that_it_has():
    config, engines = make_scheduler().config, {"old": Knobs(8), "new": Knobs(8, num_speculative_tokens=2)}
    replicas = [Replica(name, name, name, config, knobs, 0, 0, None, []) for name, knobs in engines.items()]
    for engine, drafts in ((NGRAM, 4), ({}, 2)):
        _, actions = decide(None, Observation(frozenset(engines), replicas, []), 0, spec_of(engine).policy())
        assert [each.knobs for each in actions] == [Knobs(), Knobs(num_speculative_tokens=drafts)]


def test_vllm_is_told_at_start_and_keeps_four_knobs():
    spec = spec_of(DRAFT | {"numSpeculativeTokens": 2}, runtime="vllm")
    (flag,) = (each for each in arguments_of(spec) if each.startswith("--speculative-config="))
    expected = {"method": "draft_model", "model": "org/small", "num_speculative_tokens": 2}
    assert json.loads(flag.partition("=")[2]) == expected
    policy = policy_of(spec, EngineDefaults(knobs=Knobs(), subject=spec.policy().subject))
    assert list(stored_knobs(policy)) == FOUR
    off = spec_of(NGRAM | {"numSpeculativeTokens": 0}, runtime="vllm")
    assert arguments_of(off) == arguments_of(spec_of({}, runtime="vllm"))
