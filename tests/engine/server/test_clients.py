"""What real SDKs send, and send back."""

import gzip
import json
import math
import shutil
from typing import Literal

import openai
import pytest
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from setpoint_engine.server.bodies.chat import ChatBody
from testkit.engines.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]


class Verdict(BaseModel):
    label: Literal["good", "bad"]


def chat(server, **fields):
    body = {"messages": HELLO, "max_tokens": 6, "temperature": 0} | fields
    return server.call("POST", "/v1/chat/completions", body)


def test_a_parsed_message_can_join_the_history(server):
    parse = server.openai.chat.completions.parse
    message = parse(model="tiny", messages=HELLO, response_format=Verdict).choices[0].message
    for turn in (message, message.model_dump(warnings=False)):
        again = parse(model="tiny", messages=[*HELLO, turn, *HELLO], response_format=Verdict)
        assert isinstance(again.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    "turn",
    [
        {"content": "Hi", "reasoning_content": "Greet."},
        {"content": "Hi", "reasoning": "Greet.", "reasoning_details": [{"type": "reasoning.text"}]},
        {"content": "Hi", "annotations": [{"type": "url_citation"}], "tool_calls": [], "id": "1"},
        {"content": "Hi", "provider_specific_fields": {"refusal": None}, "prefix": False},
        {"content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]},
        {"content": [{"type": "thinking", "thinking": "Greet."}, {"type": "text", "text": "Hi"}]},
        {"content": [{"type": "refusal", "refusal": "Hi"}]},
        {"content": None, "refusal": "Hi"},
    ],
    ids=str,
)
def test_what_cannot_change_a_turn_is_ignored(server, turn):
    def tokens(turn):
        return server.call("POST", "/tokenize", {"messages": [*HELLO, {"role": "assistant"} | turn]}).json

    assert tokens(turn) == tokens({"content": "Hi"})


def test_what_cannot_change_an_answer_is_ignored(server):
    extras = {
        "prediction": {"type": "content", "content": "Hi"},
        "prompt_cache_options": {"mode": "implicit"},
        "reasoning_effort": "low",
        "verbosity": "medium",
        "stream_options": {"include_obfuscation": False},
    }
    assert chat(server, **extras).json["choices"] == chat(server).json["choices"]


def test_reasoning_reaches_a_template_that_has_a_use_for_it():
    turn = {"role": "assistant", "content": "Hi", "reasoning_content": "Greet."}
    body = ChatBody.model_validate({"messages": [turn], "reasoning_effort": "none"})
    assert body.messages[0].for_template() == turn | {"reasoning": "Greet."}
    assert body.template_variables().items() >= {"reasoning_effort": "none", "enable_thinking": False}.items()


@pytest.mark.parametrize(
    "field", [{"function_call": {"name": "f"}}, {"audio": {"id": "1"}}, {"prefix": True}]
)
def test_what_would_change_a_turn_is_refused_by_name(server, field):
    response = chat(server, messages=[*HELLO, {"role": "assistant", "content": "Hi"} | field])
    assert (response.status, f"messages.1.{next(iter(field))} is not" in response.text) == (400, True)


@pytest.mark.parametrize(("strict", "has_other_keys"), [({"strict": True}, False), ({}, True)])
def test_strict_keeps_an_answer_to_the_listed_keys(server, strict, has_other_keys):
    (comma,) = server.call("POST", "/tokenize", {"prompt": ",", "add_special_tokens": False}).json["tokens"]
    wanted = {"type": "json_schema", "json_schema": {"schema": Verdict.model_json_schema()} | strict}
    answer = chat(server, response_format=wanted, logit_bias={comma: 100}, max_tokens=300).json["choices"][0]
    assert ("," in answer["message"]["content"]) == has_other_keys
    assert answer["finish_reason"] == ("length" if has_other_keys else "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": "x" * 5000}]},
        {"messages": [{"role": "user", "content": "x" * 500_000}]},
        {"max_tokens": 4090},
    ],
    ids=["tokens", "characters", "max_tokens"],
)
def test_a_request_past_the_context_has_openais_code(server, fields):
    response = chat(server, **fields)
    assert (response.status, response.json["error"]["code"]) == (400, "context_length_exceeded")


def test_a_failure_of_the_model_is_the_servers(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    # Only for this one token, so that the engine starts and serves others.
    weights["model.embed_tokens.weight"][77] = math.nan
    save_file(weights, folder / "model.safetensors")
    with serving(folder) as server:
        response = server.complete(prompt=[77])
        assert (response.status, response.json["error"]["type"]) == (500, "server_error")
        with pytest.raises(openai.APIError, match="logits are not finite") as raised:
            list(server.openai.completions.create(model="tiny", prompt=[77], stream=True))
        assert raised.value.type == "server_error"
        assert server.complete(prompt=[78], max_tokens=1).status == 200


def test_a_compressed_body_is_a_415(server):
    body = gzip.compress(json.dumps({"prompt": "Hi"}).encode())
    response = server.call("POST", "/v1/completions", body, headers={"Content-Encoding": "gzip"})
    assert (response.status, "Content-Encoding is gzip" in response.text) == (415, True)
