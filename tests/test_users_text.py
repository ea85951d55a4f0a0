"""What users write stays text wherever it goes: it is never markup, a label, a header or a flag."""

import json
from html.parser import HTMLParser

import pytest
from pydantic import ValidationError

from setpoint_gateway.config import TenantConfig
from setpoint_operator.kube.objects.children import Installation, preview
from setpoint_operator.manifest import ManifestError, parse_spec
from setpoint_operator.status import Status
from setpoint_tuner.offline.report import render_report
from setpoint_tuner.policy import Policy
from setpoint_tuner.traces import TraceError, read_trace
from testkit.engines.gateways import gateway_for
from testkit.engines.serving import serving
from testkit.manifests import TENANT
from testkit.processes import ROOT

TEXT = '</title><img src=x>"} 1\r\nX-Added: 1\n{{ 7*7 }} $(HOME) \\ 東京'


def parsed(page):
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, attributes))
    parser.handle_data = text.append
    parser.feed(page)
    return tags, "".join(text)


def test_in_the_report_page():
    saved = json.loads((ROOT / "tests/fixtures/state-v1.json").read_text())
    state = Status.model_validate(saved["resource"]["status"]).tuning

    def page(text):
        trials = [state.trials[0].model_copy(update={"reason": text})]
        changes = {"message": text, "patch": text, "trials": trials}
        return parsed(render_report(text, text, Policy(), state.model_copy(update=changes)))

    (plain_tags, plain_text), (tags, text) = page("PLAIN"), page(TEXT)
    assert (tags, text) == (plain_tags, plain_text.replace("PLAIN", TEXT)) and text.count(TEXT) == 6


async def test_in_metric_labels_and_headers(tiny_model, tmp_path, session):
    with serving(tiny_model, served_model_names=(TEXT,)) as engine:
        assert {sample.labels["model_name"] for sample in engine.samples()} == {TEXT}
        async with gateway_for(tmp_path, [engine.url]) as gateway:
            for url in (engine.url, gateway.url):
                for model, status, shown in ((TEXT, 200, "model"), (f"not {TEXT}", 404, "error")):
                    body = {"model": model, "prompt": TEXT, "user": TEXT, "max_tokens": 1}
                    async with session.post(f"{url}/v1/completions", json=body) as reply:
                        assert (reply.status, reply.content_type) == (status, "application/json")
                        assert "<img" in str((await reply.json())[shown])
                        assert not any(
                            b"img" in value or b"Added" in name for name, value in reply.raw_headers
                        )


@pytest.mark.parametrize("name", [TEXT, "search\n", 'a"b', "a b"])
def test_a_tenants_name_which_is_a_label_and_a_header_is_only_a_word(name):
    with pytest.raises(ManifestError, match=r"tenants\[0\]\.name"):
        parse_spec({"model": "m", "tenants": [TENANT | {"name": name}]})
    with pytest.raises(ValidationError):
        TenantConfig(name=name)


def test_in_pod_arguments():
    def arguments(word):
        spec = parse_spec({"model": f"{word} b", "servedModelName": word, "source": {"revision": word}})
        objects = preview("chat", "team", spec, Installation("cpu", "cuda", "control"))
        pod = next(each for each in objects if each["kind"] == "Deployment")["spec"]["template"]["spec"]
        return pod["containers"][0]["command"] + pod["containers"][0]["args"]

    plain = arguments("PLAIN")
    assert plain[0] == "setpoint" and plain[-2:] == ["--", "PLAIN b"]  # no shell, and not a flag
    # The kubelet reads $$ as one $, and expands nothing after it.
    assert arguments("--host=$(A);`b`") == [each.replace("PLAIN", "--host=$$(A);`b`") for each in plain]


@pytest.mark.parametrize(
    "lines", [["{0},b,c", "1,2,3"], ["timestamp,prompt_tokens,output_tokens", "{0},{0},{0}"]]
)
def test_a_traces_fields_cannot_drive_the_terminal_through_an_error(tmp_path, lines):
    (tmp_path / "trace.csv").write_text("\n".join(lines).format("\x1b[2Jgone"))
    with pytest.raises(TraceError) as refusal:
        read_trace(tmp_path / "trace.csv")
    assert str(refusal.value).isprintable()
