"""What the twin predicted and what was observed, wherever a person looks for it."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from setpoint_cli.views.status import show
from setpoint_operator.control.events import account_of
from setpoint_operator.kube.metrics import Deployment, Metrics
from setpoint_operator.kube.objects.common import Owner
from setpoint_operator.status import Status
from testkit.processes import ROOT

FIGURES = {"tokensPerSecond": 120, "seconds": {"latency": 1.5}}


@pytest.fixture
def resource():
    resource = json.loads((ROOT / "tests/fixtures/state-v1.json").read_text())["resource"]
    status, tuning = resource["status"], resource["status"]["tuning"]
    status |= {"headroom": 0.4, "costPerMillionTokens": 5.5}
    forecast = {
        "time": 0,
        "requests": 200,
        "trusted": True,
        "stepError": 0.04,
        "latencyError": 0.09,
        "offered": 100,
        "capacity": 140,
    }
    tuning["forecast"] = forecast | {"headroom": 0.4, "costPerMillionTokens": 5.5}
    tuning["patch"] = "spec:\n  engine:\n    maxNumSeqs: 48\n"
    tuning["trials"][-1] |= {
        "gain": 1.25,
        "prediction": {"gain": 1.3, "capacity": 140, "atThisLoad": FIGURES},
        "measured": FIGURES | {"tokensPerSecond": 118},
    }
    return resource


def test_in_the_terminal(resource, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    show(resource)
    text = capsys.readouterr().out
    parts = [
        "Off by 9% on latency, and 4% on step times",
        "40% more load fits",
        "5.5 for a million",
        "1.30x",
        "1.25x",
        "    maxNumSeqs: 48",
    ]
    assert [part for part in parts if part not in text] == []


def test_an_slo_with_no_verdict_is_told_in_words(resource, capsys):
    slo = next(each for each in resource["status"]["conditions"] if each["type"] == "SLOMet")
    slo |= {"status": "Unknown", "reason": "TooFewRequests", "message": "Too few have ended."}
    show(resource)
    assert "Unknown. Too few have ended." in capsys.readouterr().out


def test_in_an_event(resource):
    message = account_of(Status.model_validate(resource["status"]).tuning.trials[-1])
    assert "Predicted: 1.3 times the capacity, 120 tokens/s, latency 1.5s. Observed: 118 tokens/s" in message


def test_in_metrics_where_the_unknown_is_absent(resource):
    metrics = Metrics()
    metrics.lead(
        lambda: [Deployment(Owner("chat", "team", "uid"), Status.model_validate(resource["status"]), 2)]
    )
    values = {
        (sample.name.removeprefix("setpoint_deployment_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(metrics.renderer()().decode())
        for sample in family.samples
    }
    names = ["trial_predicted_gain", "trial_revised_gain", "headroom_ratio", "price_per_hour"]
    assert [values[name, "chat", "team"] for name in names] == [1.3, 1.25, 0.4, 2]
    assert values["twin_error_ratio", "chat", "steps", "team"] == 0.04
    assert ("cost_per_million_tokens", "capacity", "chat", "team") not in values
