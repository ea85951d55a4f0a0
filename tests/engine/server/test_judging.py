"""What judging and evaluation jobs send."""

import json
import re

import pytest
import transformers

from testkit.engines.checkpoints import BOS

ASK = [{"role": "user", "content": "Judge"}]
SCORE = {"type": "object", "properties": {"score": {"enum": [1, 2]}}, "additionalProperties": False}
SCORE["required"] = ["score"]


@pytest.mark.parametrize(
    ("kind", "definition", "pattern"),
    [
        ("choice", ["yes", "yes, but", 'n"o\\', "晴🙂"], 'yes|yes, but|n"o\\\\|晴🙂'),
        ("regex", r"[1-9]/10 [a-c]{2}", "[1-9]/10 [a-c]{2}"),
        ("grammar", 'root ::= "A" digit digit\ndigit ::= [0-9]', "A[0-9]{2}"),
        ("grammar", 'start: "B" /[0-9]/', "B[0-9]"),
        ("json", SCORE, '{"score": [12]}'),
        ("json", json.dumps(SCORE), '{"score": [12]}'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_answer_follows_each_structure_in_both_spellings(server, kind, definition, pattern):
    for fields in ({"structured_outputs": {kind: definition}}, {f"guided_{kind}": definition}):
        fields |= {"n": 6, "temperature": 50, "seed": 0, "max_tokens": 200}
        chat = server.call("POST", "/v1/chat/completions", {"messages": ASK} | fields)
        assert chat.status == 200, chat.text
        texts = [each["message"]["content"] for each in chat.json["choices"]]
        texts += [each["text"] for each in server.complete(**fields).json["choices"]]
        texts = [json.dumps(json.loads(text)) if kind == "json" else text for text in texts]
        assert all(re.fullmatch(pattern, text) for text in texts), texts


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_outputs": {}}, "must have one of json"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one structure"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "only one structure"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"guided_choice": []}, "at least one choice"),
        ({"guided_regex": "(a"}, "guided_regex can't be used"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar can't be used"),
        ({"guided_json": "{"}, "guided_json can't be used"),
        ({"guided_regex": "a" * 200_000}, "at most 128 KiB"),
        ({"truncate_prompt_tokens": 0}, "must be -1, or from 1 to 4096"),
        ({"truncate_prompt_tokens": 5000}, "must be -1, or from 1 to 4096"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_one_is_named(server, fields, message):
    error = server.complete(**fields).json["error"]
    assert (message in error["message"], error["param"] in fields) == (True, True), error


@pytest.mark.parametrize(
    ("prompt", "fields", "kept"),
    [
        ("abcdefgh", {}, "<s>fgh"),
        ("abcdefgh", {"truncation_side": "left"}, "efgh"),
        ("abcdefgh", {"truncation_side": "right"}, "<s>abc"),
        ("ab", {}, "<s>ab"),
        ("x" * 3_000_000 + "fgh", {}, "<s>fgh"),
        ("abc" + "x" * 3_000_000, {"truncation_side": "right"}, "<s>abc"),
        ([BOS, 67, 68, 69, 70, 71], {}, "bcde"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_prompt_is_truncated_as_in_vllm(server, prompt, fields, kept):
    response = server.complete(prompt=prompt, truncate_prompt_tokens=4, echo=True, max_tokens=0, **fields)
    assert response.json["choices"][0]["text"] == kept


def test_a_chat_can_be_truncated_to_all_that_fits(server):
    body = {
        "messages": [{"role": "user", "content": "x" * 9000}],
        "truncate_prompt_tokens": -1,
        "max_tokens": 6,
    }
    assert server.call("POST", "/v1/chat/completions", body).json["usage"]["prompt_tokens"] == 4090


@pytest.mark.parametrize("begun", ["Score:", "Score: ", "Judge"])
def test_the_last_message_is_continued_as_transformers_does_it(server, tiny_model, begun):
    messages = [*ASK, {"role": "assistant", "content": begun}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    expected = tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    body = {"messages": messages, "continue_final_message": True}
    assert server.call("POST", "/tokenize", body).json["tokens"] == expected
    chat = server.call("POST", "/v1/chat/completions", body | {"max_tokens": 5, "temperature": 0}).json
    assert (
        chat["choices"][0]["message"]["content"]
        == server.complete(prompt=expected, max_tokens=5).json["choices"][0]["text"]
    )
    assert server.call("POST", "/tokenize", body | {"add_generation_prompt": True}).status == 400


def test_a_remote_tokenizer_finds_the_special_tokens_and_the_template(server, tiny_model):
    info, tokenizer = (
        server.call("GET", "/tokenizer_info").json,
        transformers.AutoTokenizer.from_pretrained(tiny_model),
    )
    for name in ("bos_token", "eos_token", "pad_token", "chat_template"):
        assert info[name] == getattr(tokenizer, name)
