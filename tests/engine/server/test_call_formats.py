"""For every format and any cuts between tokens, a stream joins to the whole answer: what was written."""

import json
import random
from dataclasses import dataclass

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from testkit.engines.agents import FAMILIES, THINKING, Script, events_of, flat, function, write_agent
from testkit.engines.serving import serving

SEEDS, LONGEST_TOKEN = range(12), 6
TOOLS = [function(name, note={"type": "string"}, more={}) for name in ("get", "get_all", "a.b-c")]
ASK = [{"role": "user", "content": "Go"}]
WORDS = ["It", " is", "\n", " 晴", "é🙂", "<", "<tool", "[TOOL", '{"name": "Ann"}', '[{"name"', "</thi", "\\"]
# Inside a string, all of these are text.
DECOYS = [*{tag for each in FAMILIES.values() for tag in each.tags}, '"}', "{", '\\"', "\\", "\n", "🙂"]
DECOYS = [*sorted(DECOYS), '<tool_call>{"name": "get", "arguments": {}}</tool_call>']
EVENT = TypeAdapter(ResponseStreamEvent)


@dataclass
class Case:
    reasoning: str
    text: str
    calls: list
    parts: list  # pairs of text, and whether the model meant the tags in it


def make_case(family, seed):
    rng = random.Random(f"{family}/{seed}")

    def some(words, least=0):
        return "".join(rng.choices(words, k=rng.randint(least, 4)))

    def arguments():
        more = rng.choice([1.5, None, [some(DECOYS), {}], {"name": "get", "arguments": {"x": []}}])
        return json.dumps({"note": some(DECOYS), "more": more}, ensure_ascii=False)

    calls = [(rng.choice(TOOLS)["function"]["name"], arguments()) for _ in range(seed % 4)]
    text = some(WORDS, least=not calls).lstrip() or "." * (not calls)
    parts, reasoning = [], ""
    if family == "hermes" and rng.random() < 0.6:  # a call that is only thought of isn't made
        reasoning = some(WORDS) + FAMILIES[family].write([("get", "{}")]) + some(WORDS)
        parts = [(f"{THINKING[0]}{reasoning}{THINKING[1]}\n\n", True)]
    written = FAMILIES[family].write([(name, "\0") for name, _ in calls]) if calls else ""
    if family in ("llama3", "granite") and not text and rng.random() < 0.7:
        written = written.partition(">")[2]  # with no marker
    first, *others = written.split("\0")
    parts += [(text, False), (first, True)]
    for (_, given), after in zip(calls, others, strict=True):
        parts += [(given, False), (after, True)]
    return Case(reasoning, text, calls, parts)


def runs_of(case, tags):
    """Bytes that may be cut anywhere, and between them the tags that are tokens."""
    runs = [b""]
    for text, means_tags in case.parts:
        for tag in tags if means_tags else ():
            text = text.replace(tag, f"\0{tag}\0")
        first, *others = text.split("\0")
        runs[-1] += first.encode()
        runs += [each if each in tags else each.encode() for each in others]
    return runs


def cut_up(run, rng):
    while run:
        length = rng.randint(1, LONGEST_TOKEN)
        yield run[:length]
        run = run[length:]


def without_ids(message):
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", ""), message.content or "", calls


def chat_both_ways(server, **fields):
    body = {"messages": ASK, "tools": TOOLS} | fields
    response = server.call("POST", "/v1/chat/completions", body)
    assert response.status == 200, response.text
    (whole,) = ChatCompletion.model_validate(response.json).choices
    state = ChatCompletionStreamState()
    for chunk in events_of(server.call("POST", "/v1/chat/completions", body | {"stream": True})):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    (joined,) = state.current_completion_snapshot.choices
    assert without_ids(joined.message) == without_ids(whole.message)
    assert (joined.message.content, joined.finish_reason) == (whole.message.content, whole.finish_reason)
    assert len({call.id for call in joined.message.tool_calls or ()}) == len(whole.message.tool_calls or ())
    return without_ids(whole.message), whole.finish_reason


def respond_both_ways(server, **fields):
    body = {"input": ASK, "tools": list(map(flat, TOOLS))} | fields
    whole = Response.model_validate(server.call("POST", "/v1/responses", body).json)
    events = list(
        map(EVENT.validate_python, events_of(server.call("POST", "/v1/responses", body | {"stream": True})))
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")

    def contents(response):
        return [
            item.arguments if item.type == "function_call" else item.content[0].text
            for item in response.output
        ]

    joined = ["" for event in events if event.type == "response.output_item.added"]
    for event in events:
        if event.type.endswith(".delta"):
            joined[event.output_index] += event.delta
    assert joined == contents(whole) == contents(events[-1].response)
    assert [each.item for each in events if each.type == "response.output_item.done"] == events[
        -1
    ].response.output
    assert [item.status for item in whole.output] == ["completed"] * (len(joined) - 1) + [whole.status]
    by_type = dict(zip((item.type for item in whole.output), joined, strict=True))
    calls = [(item.name, item.arguments) for item in whole.output if item.type == "function_call"]
    return (by_type.get("reasoning", ""), by_type.get("message", ""), calls), whole.status


@pytest.mark.parametrize("tags_are_tokens", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_no_cut_between_tokens_changes_an_answer(tmp_path, family, tags_are_tokens):
    tags, rng = FAMILIES[family].tags if tags_are_tokens else (), random.Random(family)
    cases = [make_case(family, seed) for seed in SEEDS for _ in range(2)]
    splits = [
        [each for run in runs_of(case, tags) for each in ([run] if run in tags else cut_up(run, rng))]
        for case in cases
    ]
    pieces = {piece for split in splits for piece in split if piece not in tags}
    pieces -= {tag.encode() for tag in tags}
    model = write_agent(tmp_path, family, tags_are_tokens=tags_are_tokens, pieces=sorted(pieces))
    with serving(model) as server:
        script, tokenizer = Script(server.engine), server.engine.model.tokenizer
        ids = {
            tokenizer.token_bytes(token): token for token in range(tokenizer.size)
        } | tokenizer.added_tokens
        for case, split in zip(cases, splits, strict=True):
            script.insist([ids[piece] for piece in split])
            written = (case.reasoning, case.text, case.calls)
            assert chat_both_ways(server) == (written, "tool_calls" if case.calls else "stop")
            assert respond_both_ways(server) == (written, "completed")

            most = rng.randint(1, len(split))
            part, ending = chat_both_ways(server, max_tokens=most)
            assert ending == "length"
            assert respond_both_ways(server, max_output_tokens=most) == (part, "incomplete")
            assert part[2][:-1] == case.calls[: len(part[2])][:-1]
        assert server.metric("setpoint_grammar_compiles_total") == 1
