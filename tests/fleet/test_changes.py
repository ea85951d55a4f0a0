"""Checks and canaries, under load."""

import psutil
import pytest

from testkit.engines.checkpoints import write_checkpoint
from testkit.engines.serving import Http
from testkit.load import crowd
from testkit.manifests import resource
from testkit.processes import REAL_MODEL

CANARY = {"canary": {"percent": 25, "minDuration": "5s"}}


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    """On the reference kernels, its steps take a hundred times as long as the tiny model's."""
    return str(write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=400))


def errors(traffic):
    return [sample.error for sample in traffic.samples if sample.error]


def test_a_wrong_model_stops_no_engine_even_with_no_surge(platform, tiny_model, tmp_path):
    fields = {"rollout": {"maxSurge": 0, "maxUnavailable": 1}}
    platform.apply(resource(model=tiny_model, **fields))
    platform.condition("chat", "Ready")
    engines, http = platform.engines("chat"), Http(platform.url("chat"))
    (unserved := tmp_path / "unserved").mkdir()
    (unserved / "config.json").write_text('{"model_type": "mamba", "architectures": ["MambaForCausalLM"]}')
    for model, cause in (("/no/such/model", "is not a folder"), (str(unserved), "vllm")):
        platform.apply(resource(model=model, **fields))
        assert cause in platform.condition("chat", "Stalled", reason="CheckFailed").message
        assert http.complete().status == 200 and platform.engines("chat") == engines
    platform.apply(resource(model=tiny_model, **fields))
    platform.condition("chat", "Ready")
    assert platform.engines("chat") == engines and "RolloutCancelled" in platform.events()


@pytest.mark.timeout(1200)
def test_bad_canaries_are_rolled_back_and_a_good_one_outlives_the_operator(platform, tiny_model, deep_model):
    stable = {"model": tiny_model, "servedModelName": "chat", "rollout": CANARY, "slo": {"latency": "2s"}}
    stable |= {"tuning": {"mode": "Disabled"}, "gateway": {"shedding": "Never"}}
    platform.apply(resource(**stable))
    platform.condition("chat", "Ready")
    engines = platform.engines("chat")
    bad = {
        "it broke latency": {"model": deep_model, "engine": {"kernels": "reference"}},
        "requests were lost": {"engine": {"maxModelLen": 16}},
        "memory": {"resources": {"limits": {"memory": "32Mi"}}},
    }
    with crowd(platform.url("chat"), clients=None, rate=8) as traffic:
        for evidence, change in bad.items():
            platform.apply(resource(**stable | change))
            print(message := platform.condition("chat", "Stalled", reason="RolledBack").message)
            assert evidence in message and platform.engines("chat") == engines
    assert errors(traffic) == []
    served = [line for line in platform.access_log() if line["model"] == "chat" and line["ending"] == "ok"]
    late = [line for line in served if line["total_seconds"] > 2]
    assert late and all(line["canary"] for line in late)

    good = stable | {"engine": {"maxModelLen": 256, "maxNumSeqs": 7}}
    platform.apply(resource(**good))
    platform.condition("chat", "Reconciling", reason="Canary")
    platform.until(lambda: "has 25%" in platform.status("chat").rollout.candidate.message, "the canary")
    since = platform.status("chat").rollout.candidate.since
    platform.restart_operator()
    platform.until(lambda: is_serving(platform), "it to serve")
    with crowd(platform.url("chat"), clients=None, rate=8) as traffic:
        platform.condition("chat", "Ready")
        platform.until(lambda: not platform.engines("chat") & engines, "the old engine to go")
    status = platform.status("chat")
    assert errors(traffic) == [] and status.tuning.knobs.max_num_seqs == 7
    assert [each.result for each in status.rollout.history] == ["RolledBack"] * 3 + ["Promoted"]
    assert status.rollout.history[-1].started == since
    assert [each.max_model_len for each in Http(platform.url("chat")).openai.models.list()] == [256]
    for step in (
        "RolloutStarted",
        "CheckPassed",
        "CanaryStarted",
        "CanaryPromoted",
        "ReplacingEngines",
        "RolloutComplete",
    ):
        platform.until(lambda step=step: step in platform.events(), step)


def is_serving(platform):
    try:
        return Http(platform.url("chat")).complete().status == 200
    except OSError:
        return False


def test_status_shows_the_commit_and_a_later_replica_is_pinned_to_it(platform):
    fields = {"model": REAL_MODEL, "tuning": {"mode": "Disabled"}}
    platform.apply(resource(**fields))
    platform.condition("chat", "Ready")
    commit, (first,) = (
        platform.until(lambda: platform.status("chat").model_commit, "the commit"),
        platform.engines("chat"),
    )
    platform.apply(resource(**fields, replicas=2))
    platform.condition("chat", "Ready")
    (later,) = map(psutil.Process, platform.engines("chat") - {first})
    assert len(commit) == 40 and commit in str([later.cmdline(), later.environ()])
