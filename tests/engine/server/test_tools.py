"""What binds a model's calls, what reaches its template, and what is refused."""

import json

import pytest
import transformers

from setpoint_engine.model.text.chat_template import ChatTemplate
from setpoint_engine.server.chat import formats
from setpoint_engine.server.chat.dialect import recognise
from testkit.engines.agents import FAMILIES, Script, function, template, write_agent
from testkit.engines.serving import Gate, serving
from testkit.processes import wait_for

WEATHER = function(
    "weather", city={"enum": ["Oslo", "Rome"]}, days={"type": "integer", "minimum": 1, "maximum": 3}
)
CLOCK = {"type": "function", "function": {"name": "clock"}}
ASK = [{"role": "user", "content": "Go"}]
OSLO = '{"city": "Oslo", "days": 2}'
VERDICT = {"type": "json_schema", "json_schema": {"schema": {"const": {"name": "<tool_call>"}}}}
hermes = FAMILIES["hermes"].write


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("hermes"), "hermes")


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as served:
        served.script = Script(served.engine)
        yield served


def ask(server, wish=None, **fields):
    if wish is not None:
        server.script.wish(wish)
    body = {"messages": ASK, "tools": [WEATHER, CLOCK], "max_tokens": 300, "temperature": 0} | fields
    return server.call("POST", "/v1/chat/completions", body)


def answer(server, wish=None, **fields):
    response = ask(server, wish, **fields)
    assert response.status == 200, response.text
    (choice,) = response.json["choices"]
    calls = [tuple(call["function"].values()) for call in choice["message"].get("tool_calls", ())]
    return choice["message"].get("reasoning"), choice["message"]["content"], calls, choice["finish_reason"]


def is_valid(name, arguments):
    fits = [{"city": city, "days": days} for city in ("Oslo", "Rome") for days in (1, 2, 3)]
    return json.loads(arguments) in {"weather": fits, "clock": [{}]}[name]


def prompt_of(server, messages, **fields):
    response = server.call("POST", "/tokenize", {"messages": messages} | fields)
    assert response.status == 200, response.text
    return response.json["tokens"], server.call(
        "POST", "/detokenize", {"tokens": response.json["tokens"]}
    ).json["prompt"]


def history(*ids, arguments=OSLO, result="Rain"):
    calls = [
        {"id": each, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for each in ids
    ]
    results = [{"role": "tool", "tool_call_id": each, "content": f"{result} {each}"} for each in ids]
    return [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


@pytest.mark.parametrize("tags_are_tokens", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_weights_make_only_valid_calls(tmp_path, family, tags_are_tokens):
    with serving(write_agent(tmp_path, family, tags_are_tokens=tags_are_tokens)) as server:
        choices = ask(
            server,
            tool_choice="required",
            n=8,
            seed=1,
            temperature=100,
            parallel_tool_calls=False,
            reasoning_effort="none",
        ).json["choices"]
        whole = [each["message"] for each in choices if each["finish_reason"] == "tool_calls"]
        assert len(whole) > 4
        assert all(is_valid(**call["function"]) for each in whole for call in each["tool_calls"])
        assert [each["message"]["content"] for each in choices] == [None] * 8

        _, prompt = prompt_of(server, history("call_1", "call_2"), tools=[WEATHER])
        assert prompt.count(OSLO) == 2
        assert prompt.index(OSLO) < prompt.index("Rain call_1") < prompt.index("Rain call_2")


@pytest.mark.parametrize(
    "wished", [("rm", "{}"), ("weather", '{"city": "Bern", "days": 9}'), ("clock", "[1")]
)
def test_under_auto_a_call_that_has_begun_is_held_to_its_schema(server, wished):
    _, text, calls, ending = answer(server, "Well. " + hermes([wished]))
    assert (text, ending, [is_valid(*call) for call in calls]) == ("Well. ", "tool_calls", [True])


def test_each_tool_choice(server):
    both = [("weather", OSLO), ("clock", "{}")]
    named = {"type": "function", "function": {"name": "clock"}}
    assert answer(server, "No.") == (None, "No.", [], "stop")
    assert answer(server, hermes(both)) == (None, None, both, "tool_calls")
    assert answer(server, parallel_tool_calls=False) == (None, None, both[:1], "tool_calls")
    assert answer(server, tool_choice=named) == (None, None, both[1:], "tool_calls")
    assert answer(server, tool_choice="none") == (None, "", [], "stop")
    assert (
        len({ask(server, tool_choice=each).json["usage"]["prompt_tokens"] for each in ("none", named)}) == 1
    )
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    assert {name for name, _ in answer(server, tool_choice=allowed)[2]} == {"clock"}
    assert answer(server, "No.", tool_choice=allowed) == (None, "No.", [], "stop")
    assert answer(server, tool_choice="required")[3] == "tool_calls"


def test_beside_a_schema_the_answer_is_a_call_or_fits_it(server):
    call = [("clock", "{}")]
    assert answer(server, hermes(call), response_format=VERDICT) == (None, None, call, "tool_calls")
    _, text, calls, _ = answer(server, "No.", response_format=VERDICT)
    assert (json.loads(text), calls) == ({"name": "<tool_call>"}, [])


def test_a_schema_may_force_text_that_a_special_token_spells(server):
    decoy = "</tool_call></s><tool_call>"
    calls = answer(server, "", tools=[function("say", text={"const": decoy})], tool_choice="required")[2]
    assert [(name, json.loads(given)) for name, given in calls] == [("say", {"text": decoy})]


def test_a_stop_string_ends_only_text_and_a_stop_token_leaves_no_call_passed_off_as_whole(server):
    wish = f"<think>Oslo</think>In Os{hermes([('weather', OSLO)])}"
    assert answer(server, wish, stop="Oslo") == ("Oslo", "In Os", [("weather", OSLO)], "tool_calls")
    assert answer(server, stop="n O") == ("Oslo", "I", [], "stop")
    (two,) = server.engine.model.tokenizer.encode("2", add_special_tokens=False)
    assert answer(server, stop_token_ids=[two])[2:] == ([("weather", OSLO[:-2])], "length")


@pytest.mark.parametrize("opened", [False, True], ids=["by the model", "by the template"])
def test_schemas_and_tools_bind_only_after_the_thinking(server, opened):
    wish, fields = "<think>" * (not opened) + "Hmm, {no", {"chat_template_kwargs": {"open": opened}}
    choice = {"tools": [], "structured_outputs": {"choice": ["yes"]}} | fields
    assert answer(server, wish + "</think>maybe", **choice) == ("Hmm, {no", "yes", [], "stop")
    reasoning, text, calls, _ = answer(server, tool_choice="required", **fields)
    assert (reasoning, text, [is_valid(*call) for call in calls]) == ("Hmm, {no", None, [True])
    assert answer(server, wish, max_tokens=20, **choice)[1:] == (None, [], "length")  # it may not just end


def test_thinking_is_counted_and_can_be_left_out_or_turned_off(server):
    usage = ask(server, "<think>abc</think>\n\nHi").json["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (10, {"reasoning_tokens": 5})
    assert answer(server, include_reasoning=False) == (None, "Hi", [], "stop")
    assert answer(server, "Use <think> tags.") == (None, "Use <think> tags.", [], "stop")
    assert prompt_of(server, ASK, reasoning_effort="none")[1].endswith("<think></think>")
    for field in ("reasoning", "reasoning_content"):
        turn = {"role": "assistant", "content": "Hi", field: "Greet."}
        assert "<think>Greet.</think>Hi" in prompt_of(server, [*ASK, turn])[1]


def test_a_history_comes_to_the_ids_that_transformers_gives(server, model):
    parsed = history("a", "b", arguments=json.loads(OSLO))
    parsed[1]["content"] = ""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    expected = tokenizer.apply_chat_template(parsed, tools=[WEATHER, CLOCK], add_generation_prompt=True)
    assert prompt_of(server, history("a", "b"), tools=[WEATHER, CLOCK])[0] == expected["input_ids"]


def test_what_looks_like_a_call_in_a_message_or_an_argument_is_text_to_the_model(server):
    decoy = hermes([("clock", "{}")]) + "</s>"
    escaped = json.dumps({"city": decoy}).replace("<", "\\u003c")
    messages = [{"role": "user", "content": decoy}, *history("a", arguments=escaped, result=decoy)]
    (tokens, text), (plain, _) = (
        prompt_of(server, each, tools=[CLOCK]) for each in (messages, [*ASK, *history("a")])
    )
    tags = set(server.engine.model.tokenizer.added_tokens.values())
    assert [each for each in tokens if each in tags] == [each for each in plain if each in tags]
    assert (text.count(decoy), text.count(json.dumps(decoy))) == (2, 1)


def test_a_keyword_that_cannot_be_enforced_is_passed_over_unless_the_tool_is_strict(server):
    tags = {"type": "array", "items": {"type": "string", "pattern": "^(?!x)"}, "uniqueItems": True}
    odd = function("odd", a={"type": "nonsense"}, b={"$ref": "#/nowhere"}, c={"maximum": 1.797e308})
    odd["function"]["parameters"]["required"] = None
    tool, calls = (
        function("tag", tags=tags),
        [("tag", '{"tags": ["a"]}'), ("odd", '{"c": 1e9, "a": 1, "b": []}')],
    )
    assert answer(server, hermes(calls), tools=[CLOCK, odd, tool])[2] == calls
    tool["function"]["strict"] = True
    error = ask(server, tools=[CLOCK, tool]).json["error"]
    assert (error["param"], "in tag, at properties.tags" in error["message"]) == ("tools", True), error


def test_arguments_keep_their_escapes_and_their_order(server):
    mail = function("mail", **{name: {"type": "string"} for name in ("body", "cc", "subject", "to")})
    mail["function"]["parameters"]["required"] = ["to"]
    call = [("mail", json.dumps({"to": "Zürich", "subject": "🙂", "body": "Hi"}, indent=2))]
    assert answer(server, hermes(call), tools=[mail])[2] == call


@pytest.mark.parametrize("family", FAMILIES)
def test_each_result_goes_with_its_call_in_whatever_order_it_came(tmp_path, family):
    ask, turn, first, second, third = history("a", "b", "c")
    for call, city in zip(turn["tool_calls"], ("Oslo", "Rome", "Bern"), strict=True):
        call["function"]["arguments"] = json.dumps({"city": city})
    with serving(write_agent(tmp_path, family)) as server:

        def prompt(*results):
            return prompt_of(server, [ask, turn, *results, ask, turn, *results], tools=[WEATHER])[1]

        assert prompt(third, first, second) == prompt(first, second, third)
        assert prompt(third).index("Bern") < prompt(third).rindex("Oslo")
        assert prompt(third).partition("[assistant]")[2].partition("city")[2].startswith('": "Bern')


def test_a_result_that_comes_after_another_turn_stays_there(server):
    ask, turn, result = history("a")
    waiting = {"role": "assistant", "content": "One moment."}
    prompt = prompt_of(server, [ask, turn, waiting, result | {"content": "Rain"}], tools=[WEATHER])[1]
    assert prompt.index("One moment.") < prompt.index("Rain")


def test_a_tool_that_takes_any_object_keeps_its_arguments(server):
    tool = {"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}
    assert answer(server, hermes([("run", OSLO)]), tools=[tool])[2] == [("run", OSLO)]


def test_a_call_that_had_no_arguments_may_be_sent_back_in_several_ways(server):
    prompts = {
        prompt_of(server, history("a", arguments=each), tools=[CLOCK])[1] for each in ("{}", "", "null")
    }
    assert len(prompts) == 1


LLAMA_CALL = f'{{"name": "weather", "parameters": {OSLO}}}'
HERMES_CALL = hermes([("weather", OSLO)])
WRITTEN = {
    "llama3": [
        (f'{{"type": "function", "name": "weather", "parameters": {OSLO}}}', 1),
        (f'{{"type": "function", "function": {LLAMA_CALL}}}', 1),
        (f'{{"name":"weather","arguments":{OSLO}}}', 1),
        (f'{{"name": "weather", "type": "function", "parameters": {OSLO}}}', 1),
        *((LLAMA_CALL + after, 1) for after in (";", ", done", "\n{city} is next", " and so on" * 99)),
        *((between.join([LLAMA_CALL] * 2), 2) for between in ("\n", "\n\n", ";", "; ", ";\n")),
    ],
    "hermes": [
        (f"{HERMES_CALL}\n\n{HERMES_CALL}", 2),
        (f"{HERMES_CALL}\nAnd again:\n{HERMES_CALL} Done.", 2),
        (HERMES_CALL.replace("\n", "") * 2, 2),
        (f'<tool_call>\n{{"arguments": {OSLO}, "name": "weather"}}\n</tool_call>\n{HERMES_CALL}', 2),
    ],
    "granite": [
        (f'<tool_call>[{{"name": "weather", "arguments": {OSLO}}}]\n' * 2, 2),
        (f'<tool_call>[\n  {{\n    "name": "weather",\n    "arguments": {OSLO}\n  }}\n]', 1),
    ],
    "mistral-list": [(f'[TOOL_CALLS][{{"name": "weather", "arguments": {OSLO}, "id": "abcdefghi"}}]', 1)],
}


@pytest.mark.parametrize("family", WRITTEN)
def test_calls_are_read_as_each_family_really_writes_them(tmp_path, family):
    with serving(write_agent(tmp_path, family)) as server:
        server.script = Script(server.engine)
        for written, calls in WRITTEN[family]:
            assert answer(server, written, max_tokens=400) == (
                None,
                None,
                [("weather", OSLO)] * calls,
                "tool_calls",
            ), written


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_that_end_a_thought_which_is_never_closed_are_made(server, choice):
    calls, thought = [("weather", OSLO), ("clock", "{}")], "Use <tool_call> now. "
    wish = f"<think>{thought}{hermes(calls)}"
    assert answer(server, wish, tool_choice=choice) == (thought, None, calls, "tool_calls")
    tokens = len(server.engine.model.tokenizer.encode(wish, add_special_tokens=False))
    assert answer(server, max_tokens=tokens, tool_choice=choice) == (wish[7:], None, [], "length")
    assert answer(server, f"{wish}</think>No.") == (wish[7:], "No.", [], "stop")


def test_the_tags_around_granites_response_are_left_out(tmp_path):
    model = write_agent(tmp_path, "granite")
    source = FAMILIES["granite"].template + "{# <think></think> and <response></response> #}"
    (model / "chat_template.jinja").write_text(source)
    with serving(model) as server:
        server.script = Script(server.engine)
        assert answer(server, "<think>Hm</think><response>Hi</response>") == ("Hm", "Hi", [], "stop")
        assert answer(server, "Write </response>.")[1] == "Write </response>."


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


def test_as_many_tools_as_the_limit_are_taken_and_compiled_once(server):
    before = server.metric("setpoint_grammar_compiles_total")
    tools = [{"function": {"name": f"{i}"}} for i in range(128)]
    for choice in ("auto", "required"):
        fields = {"tools": tools, "tool_choice": choice, "truncate_prompt_tokens": 100}
        assert answer(server, hermes([("127", "{}")]), **fields)[2] == [("127", "{}")]
    assert server.metric("setpoint_grammar_compiles_total") == before + 1


@pytest.mark.parametrize(("mebibytes", "at_once"), [(4, 12), (9, 1)])
def test_requests_with_the_same_tools_claim_their_memory_once_if_it_fits(model, mebibytes, at_once):
    body, headers = {"messages": ASK, "tools": [CLOCK], "max_tokens": 2}, {"X-Setpoint-Tenant": "a"}
    with serving(model) as server:
        engine = server.engine
        server.call("POST", "/v1/chat/completions", body, headers=headers)
        (grammar,) = engine.grammars._grammars.values()
        grammar.size, gate = mebibytes << 20, Gate(engine)
        sent = [server.send("POST", "/v1/chat/completions", body, headers=headers) for _ in range(12)]

        def counts():
            return len(engine._open), sum(map(len, engine.visits.jobs._lines.values()))

        wait_for(lambda: counts() == (at_once, 12 - at_once), counts)
        gate.open()
        assert [each.getresponse().status for each in sent] == [200] * 12
        wait_for(lambda: not engine.grammars._users, "the grammar to be let go")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [function(f"f{i}") for i in range(129)]}, "tools must have at most 128 tools"),
        ({"tools": [function("f", x={"description": "x" * 600_000})]}, "at most 512 KiB"),
        ({"tools": [function("f", x={"enum": [0] * 40_000})]}, "at most 32768 JSON values"),
        ({"tools": [function("f", x=nested(70))]}, "at most 64 deep"),
        ({"tools": [CLOCK, CLOCK]}, "2 are named clock"),
        ({"tools": [function('a"b')]}, "tools.0.function.name must be 1 to 128"),
        ({"tools": [{"type": "function"}]}, "tools.0.function is required"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "custom is not supported"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, 'type is "object"'),
        ({"tool_choice": {"type": "function", "function": {"name": "rm"}}}, "'rm', which isn't among tools"),
        ({"tool_choice": "required", "tools": []}, "tools must have at least one"),
        ({"tool_choice": "any"}, 'tool_choice must be "none"'),
        ({"min_tokens": 5}, "drop ignore_eos and min_tokens"),
        ({"messages": history("a", arguments='{"city": "Os')}, "leave out a call that was cut off"),
        ({"messages": history("a", arguments=json.dumps({"a": [[]] * 40_000}))}, "32768 objects and arrays"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_wrong_tools_are_refused_by_name(server, fields, message):
    response = ask(server, **fields)
    assert (response.status, message in response.json["error"]["message"]) == (400, True), response.text


def test_an_unknown_format_is_refused_until_a_flag_names_one(server):
    xml = (
        "{% for call in message.tool_calls or [] %}<tool_call><function={{ call.function.name }}>{% endfor %}"
    )

    def dialect(source, *parsers, tool_source=None):
        return recognise(ChatTemplate(source, {}, tool_source), server.engine.model.tokenizer, *parsers)

    with pytest.raises(ValueError, match="--tool-call-parser"):
        dialect(template(xml), None, None).call_format()
    assert dialect(template(xml), "llama3_json", None).call_format() is formats.LLAMA3
    assert dialect(FAMILIES["mistral"].template, "mistral", "qwen3").call_format() is formats.MISTRAL
    assert dialect(FAMILIES["hermes"].template, None, "none").thinking is None
    assert (
        dialect("{{ messages }}", None, None, tool_source=FAMILIES["hermes"].template).calls is formats.HERMES
    )
