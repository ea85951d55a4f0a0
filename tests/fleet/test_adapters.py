"""`spec.adapters`, behind an LLMGateway."""

import pytest
from openai import NotFoundError

from testkit.engines.checkpoints import write_adapter
from testkit.engines.serving import Http
from testkit.manifests import gateway, resource


def adapters_come_and_go(platform, spec, folder):
    def apply(**adapters):
        listed = [{"name": name, "model": str(model)} for name, model in adapters.items()]
        platform.apply(
            gateway(), resource(**spec, servedModelName="chat", gateway={"ref": "front"}, adapters=listed)
        )
        platform.condition("chat", "Ready")

    def answer(model):
        return (
            client.completions.create(model=model, prompt="Hello", max_tokens=12, temperature=0)
            .choices[0]
            .text
        )

    def names():
        return [each.id for each in client.models.list()]

    write_adapter(folder / "legal", spec["model"], r=8)
    apply()
    engines, client = platform.engines("chat"), Http(platform.url("front")).openai
    base = answer("chat")
    apply(legal=folder / "legal", bad="/no/such/adapter")
    assert "1 of 2 failed to load. bad: " in platform.condition("chat", "AdaptersReady", "False").message
    platform.until(lambda: names() == ["chat", "legal"], "the adapter to be listed")
    assert answer("legal") != base == answer("chat")
    platform.until(lambda: "Adapter bad: " in platform.events(), "an Event")
    apply()
    platform.until(lambda: names() == ["chat"] and not platform.status("chat").adapters, "the adapters to go")
    with pytest.raises(NotFoundError):
        answer("legal")
    assert platform.engines("chat") == engines


def test_adapters_come_and_go_with_no_restart(platform, tiny_model, tmp_path):
    adapters_come_and_go(platform, {"model": tiny_model}, tmp_path)
