"""Three models and two tenants behind one URL, through the `openai` client."""

import json

import pytest
from openai import AuthenticationError, NotFoundError, OpenAI, RateLimitError

from testkit.manifests import gateway, resource, secret

TENANTS = [
    {"name": "search", "keySecretRef": {"name": "keys", "key": "search"}},
    {
        "name": "intern",
        "keySecretRef": {"name": "keys", "key": "intern"},
        "models": ["chat", "rare"],
        "requestsPerMinute": 3,
    },
]
SLEEPY = {"minReplicas": 0, "maxReplicas": 1, "scaleDownAfter": "1s", "scaleToZeroAfter": "3s"}


def ask(client, model, **options):
    body = {"max_tokens": 4, "extra_body": {"ignore_eos": True}} | options
    return client.completions.create(model=model, prompt="A secret prompt", **body)


def test_three_models_serve_two_tenants_and_come_and_go_with_no_stream_cut(platform, tiny_model, tmp_path):
    def model(name, **fields):
        return resource(
            name, model=tiny_model, servedModelName=name, **{"gateway": {"ref": "front"}} | fields
        )

    def names(client):
        return [each.id for each in client.models.list()]

    front = [secret("keys", search="sk-search", intern="sk-intern"), gateway(tenants=TENANTS)]
    chat, code, rare = model("chat"), model("code"), model("rare", autoscaling=SLEEPY)
    platform.apply(*front, chat, code, rare)
    for name, reason in (("chat", "Serving"), ("code", "Serving"), ("rare", "ScaledToZero")):
        platform.condition(name, "Ready", reason=reason)
    platform.until(lambda: not platform.engines("rare"), "its engine to stop")
    url = f"{platform.url('front')}/v1"
    search, intern, nobody = (
        OpenAI(base_url=url, api_key=f"sk-{key}", max_retries=0) for key in ("search", "intern", "x")
    )
    assert (names(search), names(intern)) == (["chat", "code", "rare"], ["chat", "rare"])
    assert [ask(search, name).model for name in ("chat", "code")] == ["chat", "code"]
    with pytest.raises(AuthenticationError):
        ask(nobody, "chat")
    with pytest.raises(NotFoundError):
        ask(intern, "code")
    assert ask(intern, "chat", extra_headers={"X-Request-Id": "order-7"}).usage.completion_tokens == 4
    assert not platform.engines("rare")
    assert ask(intern, "rare", extra_headers={"X-Request-Id": "waker"}).model == "rare"
    with pytest.raises(RateLimitError):
        for _ in range(3):
            ask(intern, "chat")

    account = json.loads(platform.setpoint("why", "order-7", "--json").stdout)
    total, *parts = account["seconds"].values()
    assert (account["deployment"], account["tenant"], account["preemptions"]) == ("chat", "intern", 0)
    assert sum(parts) == pytest.approx(total, abs=0.002) and account["longestGapSeconds"] is not None
    print(said := platform.setpoint("why", "waker").stdout)
    assert said.endswith("The largest part: gateway's queue.\n")
    assert "no recent request" in platform.setpoint("why", "unknown").stderr
    assert "code, by code" in platform.setpoint("status", "front").stdout
    assert "Wrote 1 requests" in platform.setpoint("export", "-o", tmp_path / "t.csv", "--name=code").stdout
    (line,) = (each for each in platform.access_log() if each["client_id"] == "order-7")
    assert (line["model"], line["output_tokens"]) == ("chat", 4) and "secret" not in json.dumps(
        platform.access_log()
    )

    # Too long for the sockets to hold, so each is still being written when its reader comes back.
    engines, long = platform.engines("code"), {"stream": True, "max_tokens": 400, "n": 32, "logprobs": 5}
    stream = ask(search, "code", **long)
    platform.apply(*front, chat, model("code", gateway={}), rare)
    platform.until(lambda: names(search) == ["chat", "rare"], "code to leave")
    assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == 32
    platform.condition("code", "Ready")
    own = platform.status("code").url
    own = OpenAI(
        base_url=f"{platform.url('code') if '.svc' in own else own}/v1", api_key="none", max_retries=0
    )
    stream = ask(own, "code", **long)
    platform.apply(*front, chat, code)
    platform.until(lambda: names(search) == ["chat", "code"], "code to join, and rare to go")
    assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == 32
    platform.condition("code", "Ready")
    assert ask(search, "code").model == "code" and platform.engines("code") == engines
