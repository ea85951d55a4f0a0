"""The Responses API, through OpenAI's own client and types. test_call_formats.py has its streams of calls."""

import math
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseErrorEvent
from pydantic import BaseModel

from setpoint_engine.model.sampling.row import BrokenModelError
from testkit.engines.agents import FAMILIES, Script, events_of, flat, function, write_agent
from testkit.engines.serving import serving

CLOCK = function("clock", zone={"type": "string"})
CALLS = [("clock", '{"zone": "CET"}'), ("clock", '{"zone": "UTC"}')]


class Verdict(BaseModel):
    label: Literal["good", "bad"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(write_agent(tmp_path_factory.mktemp("hermes"), "hermes")) as served:
        served.script = Script(served.engine)
        yield served


def test_output_items_go_back_as_input_and_come_to_the_same_prompt_as_a_chat(server, monkeypatch):
    server.script.wish("<think>Ask.</think>Wait." + FAMILIES["hermes"].write(CALLS))
    fields = {"model": "tiny", "instructions": "Be brief.", "tools": [flat(CLOCK)]}
    with server.openai.responses.stream(input="Time?", **fields) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output_text, first.usage.output_tokens_details.reasoning_tokens) == ("Wait.", 6)

    prompts, submit = [], server.engine.submit
    monkeypatch.setattr(
        server.engine,
        "submit",
        lambda job, model: (prompts.append(job.generations[0].sampler.prompt), submit(job, model)),
    )
    server.script.wish("Noon.")
    ids, asked = [item.call_id for item in first.output[2:]], {"role": "user", "content": "Time?"}
    results = [{"type": "function_call_output", "call_id": each, "output": "12:00"} for each in ids]
    assert (
        server.openai.responses.create(input=[asked, *first.output, *results], **fields).output_text
        == "Noon."
    )
    calls = [
        {"id": each, "function": {"name": name, "arguments": given}}
        for each, (name, given) in zip(ids, CALLS, strict=True)
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        asked,
        {"role": "assistant", "reasoning": "Ask.", "content": "Wait.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": each, "content": "12:00"} for each in ids),
    ]
    server.openai.chat.completions.create(model="tiny", messages=messages, tools=[CLOCK])
    assert prompts[0] == prompts[1]


def test_structured_output(server):
    server.script.wish("I would rather not")
    parsed = server.openai.responses.parse(
        model="tiny", input="Judge", text_format=Verdict, temperature=0
    ).output_parsed
    assert isinstance(parsed, Verdict)


@pytest.mark.parametrize(
    "fields",
    [
        {"text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "low", "summary": "auto"}},
        {"text": {"format": {"type": "json_schema", "name": "v", "schema": Verdict.model_json_schema()}}},
        {"tool_choice": {"type": "function", "name": "clock"}, "metadata": {"run": "1"}, "store": True},
        {
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "auto",
                "tools": [{"type": "function", "name": "clock"}],
            }
        },
        {"include": ["reasoning.encrypted_content"], "truncation": "disabled", "background": False},
        {"text": {"verbosity": "low"}, "reasoning": {"effort": "none"}, "include": []},
        {"metadata": {"large": "x" * 2_000_000}},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_what_a_response_repeats_of_its_request_is_valid(server, fields):
    server.script.wish("")
    body = {"input": "Hi", "tools": [flat(CLOCK)], "max_output_tokens": 99} | fields
    response = Response.model_validate(server.call("POST", "/v1/responses", body).json)
    assert (response.metadata, response.tools[0].name) == (fields.get("metadata", {}), "clock")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported; nothing is stored"),
        ({"conversation": "conv_1"}, "conversation is not supported; nothing is stored"),
        ({"background": True}, "background is not supported; nothing is stored"),
        ({"prompt": {"id": "p"}}, "prompt is not supported; nothing is stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference is not supported; nothing"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image is not supported"),
        ({"tools": [{"type": "web_search"}]}, "web_search is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "file_search is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include is not supported for message.output_text"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"input": []}, "input must have at least one message"),
        ({"input": "x" * 5000}, "but input has at least"),
        ({"max_output_tokens": math.inf}, "max_output_tokens must"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format can't be used"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_served_is_refused_by_name(server, fields, message):
    response = server.call("POST", "/v1/responses", {"input": "Hi"} | fields)
    assert (response.status, message in response.json["error"]["message"]) == (400, True), response.text
    assert response.json["error"]["param"].partition(".")[0] in fields


def test_no_response_is_kept(server):
    with pytest.raises(openai.NotFoundError, match="nothing is stored"):
        server.openai.responses.retrieve("resp_1")


def test_a_stream_that_fails_ends_with_an_error_event(server, monkeypatch):
    monkeypatch.setattr(server.script, "_next", lambda *_: BrokenModelError("it broke"))
    *_, last = events_of(server.call("POST", "/v1/responses", {"input": "Hi", "stream": True}))
    assert ResponseErrorEvent.model_validate(last).message == "it broke"
    with pytest.raises(openai.APIError, match="it broke"):
        list(server.openai.responses.create(model="tiny", input="Hi", stream=True))


def test_a_clients_own_metadata_is_passed_over(server):
    server.script.wish("Hello")
    assert server.call("POST", "/v1/responses", {"input": "Hi", "client_metadata": {"a": "b"}}).status == 200
