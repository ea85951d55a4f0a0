"""No value in any field harms another request."""

import math

import pytest

from setpoint_engine.server.bodies.chat import ChatBody
from setpoint_engine.server.bodies.generation import CompletionBody
from setpoint_engine.server.bodies.limits import MAX_BODY_BYTES
from setpoint_engine.server.bodies.responses import ResponsesBody
from testkit.engines.checkpoints import VOCAB
from testkit.engines.serving import Gate, serving

HELLO = [{"role": "user", "content": "Hello"}]

REFERENCE_CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(2500)} | {"2500": {}},
}


def schema(definition):
    return {"type": "json_schema", "json_schema": {"schema": definition}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            ({"prompt": [5, bad]}, "prompt must hold token ids from 0 to 271")
            for bad in (-1, VOCAB, 1.5, True, None)
        ),
        *(({"stop_token_ids": [bad]}, "stop_token_ids must hold token ids") for bad in (-1, VOCAB)),
        *(({"logit_bias": {bad: 1}}, "logit_bias must hold token ids") for bad in (-1, VOCAB, "x", "²")),
        ({"prompt": []}, "prompt must have at least one token"),
        ({"prompt": None}, "prompt is required"),
        ({"prompt": [5] * 5000}, "maximum context length is 4096"),
        ({"prompt": "x" * 1_000_000}, "maximum context length is 4096"),
        ({"prompt": ["x"] * 1025}, "prompts times n must be at most 1024"),
        ({"prompt": ["x" * 4000] * 8, "n": 128}, "prompt tokens times n must be at most"),
        ({"logprobs": 20, "n": 128, "max_tokens": 4000}, "at most 2097152 logprobs"),
        ({"response_format": schema(REFERENCE_CHAIN)}, "its schema is too deep"),
        ({"response_format": schema({"type": "string", "pattern": "a?" * 30000})}, "1024 quantifiers"),
        ({"guided_regex": "a?" * 30000}, "1024 optional parts"),
        ({"max_tokens": 4095}, "maximum context length is 4096"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens must be at most max_tokens"),
        ({"temperature": -1}, "temperature must be at least 0 and at most 100"),
        ({"temperature": math.nan}, "temperature must be a finite number"),
        ({"top_p": "high"}, "top_p must be a valid number"),
        ({"n": 129}, "n must be at least 1 and at most 128"),
        ({"stop": ["x"] * 65}, "at most 64 items"),
        ({"stop": "x" * 1025}, "at most 1024 characters"),
        ({"best_of": 3}, "best_of is not supported"),
        ({"suffix": "end"}, "suffix is not supported"),
        ({"temprature": 1}, "temprature is not supported; the fields here are"),
        ({"response_format": schema({"type": "nonsense"})}, "response_format can't be used"),
        ({"response_format": schema({"description": "x" * 200_000})}, "at most 128 KiB"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_field_is_named_with_what_is_allowed(server, fields, message):
    response = server.complete(**fields)
    assert response.status == 400
    assert message in response.json["error"]["message"]
    assert response.json["error"]["param"] in fields


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages.0.role must be 'system'"),
        ({"messages": [{"role": "tool", "content": ""}]}, "no tools here"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "image_url is not",
        ),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "chat template has no tools"),
        ({"functions": [{"name": "f"}]}, "functions is not supported; use tools"),
        ({"top_logprobs": 2}, "needs logprobs"),
    ],
)
def test_a_wrong_chat_is_named(server, fields, message):
    response = server.call("POST", "/v1/chat/completions", {"messages": HELLO} | fields)
    assert (response.status, message in response.json["error"]["message"]) == (400, True), response.text


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 100_000], ids=range(6)
)
def test_a_body_that_is_no_json_object(server, body):
    response = server.call("POST", "/v1/completions", body)
    assert (response.status, "the body" in response.json["error"]["message"]) == (400, True)


def test_a_body_past_the_limit(server):
    response = server.call("POST", "/v1/completions", b" " * (MAX_BODY_BYTES + 1))
    assert (response.status, response.json["error"]["message"]) == (413, "the body must be at most 4 MiB")


def test_fields_that_ask_for_nothing_are_taken(server):
    assert server.complete(best_of=1, user="someone", suffix=None, stop=None, tools=[]).status == 200
    assert server.complete(n=2, best_of=2, stop=[""], max_tokens=4.0, bad_words=[]).status == 200
    messages = [*HELLO, {"role": "assistant", "content": None}, *HELLO]
    chat = {
        "messages": messages,
        "max_tokens": 1,
        "add_special_tokens": False,
        "continue_final_message": False,
    }
    assert server.call("POST", "/v1/chat/completions", chat).status == 200


def test_a_default_length_gives_way_to_the_pool_as_it_is_when_the_request_is_taken(tiny_model):
    with serving(tiny_model, max_blocks=4) as server:
        answer = server.call("POST", "/v1/chat/completions", {"messages": HELLO, "ignore_eos": True})
        assert answer.json["usage"]["total_tokens"] == 64


ODD_VALUES = [
    -1,
    0,
    1e-320,
    1e308,
    2**31 - 1,
    2**63,
    10**40,
    math.nan,
    -math.inf,
    True,
    "",
    "x",
    [],
    [[]],
    [""],
    {},
    {"": {}},
]


@pytest.mark.slow
def test_odd_values_in_every_field_leave_a_running_stream_unharmed(tiny_model):
    with serving(tiny_model) as server:
        expected = server.complete(max_tokens=300, ignore_eos=True).json["choices"][0]["text"]
        routes = {
            "/v1/completions": (CompletionBody, {"prompt": "Hi"}),
            "/v1/chat/completions": (ChatBody, {"messages": HELLO}),
            "/v1/responses": (ResponsesBody, {"input": "Hi"}),
        }
        for path, (kind, valid) in routes.items():
            short = {"max_output_tokens" if kind is ResponsesBody else "max_tokens": 2}
            for field in kind.model_fields:
                with server.openai.completions.create(
                    model="tiny",
                    prompt="Hello",
                    max_tokens=300,
                    temperature=0,
                    stream=True,
                    extra_body={"ignore_eos": True},
                ) as stream:
                    for value in ODD_VALUES:
                        response = server.call("POST", path, valid | short | {field: value})
                        assert response.status in (200, 400, 404), (field, value, response.text)
                    assert "".join(chunk.choices[0].text for chunk in stream) == expected
        assert server.call("GET", "/health").status == 200


def test_a_request_that_fails_in_the_step_fails_alone(tiny_model):
    with serving(tiny_model) as server:
        gate = Gate(server.engine)
        bystander = server.send(
            "POST", "/v1/completions", {"prompt": "Hi", "max_tokens": 50, "ignore_eos": True}
        )
        gate.allow(10)
        nothing_allowed = server.complete(min_tokens=1, stop_token_ids=list(range(VOCAB)))
        gate.open()
        assert (nothing_allowed.status, "no token can be drawn" in nothing_allowed.text) == (400, True)
        assert bystander.getresponse().status == 200
