"""The official client, over a real socket."""

import json
import shutil
from pathlib import Path
from typing import Literal

import openai
import pytest
import transformers
from pydantic import BaseModel

from testkit.engines.checkpoints import BOS, EOS, SECOND_EOS, VOCAB
from testkit.engines.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]


def complete(server, extra=None, **fields):
    fields = {"model": "tiny", "prompt": "Hello", "max_tokens": 12, "temperature": 0} | fields
    return server.openai.completions.create(
        **fields, extra_body={"ignore_eos": True, "return_token_ids": True} | (extra or {})
    )


def chat(server, **fields):
    return server.openai.chat.completions.create(
        **{"model": "tiny", "messages": HELLO, "temperature": 0} | fields
    )


def tokenize(server, text):
    return server.call("POST", "/tokenize", {"prompt": text, "add_special_tokens": False}).json["tokens"]


def spelling(text):
    """What makes the random model write this text, in quotes."""
    return {"structured_outputs": {"choice": [f'"{text}"']}}


def test_a_stream_adds_up_to_the_whole_answer(server):
    whole = complete(server, max_tokens=60)
    *chunks, last = complete(server, max_tokens=60, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 59 + ["length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 6, 60)


def test_characters_split_across_tokens_stream_whole(server):
    chunks = list(chat(server, extra_body=spelling("naïve 🦊 東京 ok"), stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == '"naïve 🦊 東京 ok"'
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [({}, '"one ', "stop"), ({"max_completion_tokens": 7}, '"one EN', "length")],
)
def test_a_stop_string_across_tokens(server, fields, text, reason):
    fields = fields | {"extra_body": spelling("one END two"), "stop": "END"}
    choice = chat(server, **fields).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    assert "".join(chunk.choices[0].delta.content for chunk in chat(server, **fields, stream=True)) == text


def test_either_eos_ends_an_answer_unless_told_otherwise(server):
    for eos in (EOS, SECOND_EOS):
        eager = {"logit_bias": {eos: 100}}
        stopped = complete(server, {"ignore_eos": False}, **eager)
        assert (
            stopped.choices[0].finish_reason,
            stopped.choices[0].text,
            stopped.usage.completion_tokens,
        ) == ("stop", "", 1)
        assert complete(server, {"ignore_eos": False, "min_tokens": 4}, **eager).usage.completion_tokens == 5
        assert complete(server, **eager).choices[0].token_ids == [eos] * 12


def test_stop_token_ids(server):
    tokens = complete(server).choices[0].token_ids
    choice = complete(server, {"stop_token_ids": [tokens[3]]}).choices[0]
    assert (choice.token_ids, choice.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")


def test_a_chat_prompt_has_transformers_ids_and_one_bos(server, tiny_model):
    expected = transformers.AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        HELLO, add_generation_prompt=True
    )
    tokens = server.call("POST", "/tokenize", {"messages": HELLO}).json["tokens"]
    assert tokens == expected["input_ids"] and tokens.count(BOS) == 1
    assert chat(server, max_tokens=1).usage.prompt_tokens == len(tokens)
    assert (
        server.call("POST", "/detokenize", {"tokens": tokens}).json["prompt"]
        == "<s>[user] Hello</s>[assistant] "
    )


def test_content_parts_are_the_same_as_text(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    plain = [{"role": "user", "content": "a\nb"}]
    assert (
        chat(server, messages=parts, max_tokens=8).choices
        == chat(server, messages=plain, max_tokens=8).choices
    )


def test_an_answer_can_be_sent_back_as_a_message(server):
    answer = chat(server, max_tokens=4).choices[0].message
    assert chat(server, messages=[*HELLO, answer.model_dump(), *HELLO], max_tokens=4).choices[0].finish_reason


def test_lists_of_prompts_and_n(server):
    prompts = ["one", "other"]
    response = complete(server, prompt=prompts, n=2)
    expected = [complete(server, prompt=prompt).choices[0].text for prompt in prompts for _ in range(2)]
    assert [(choice.index, choice.text) for choice in response.choices] == list(enumerate(expected))
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (4 + 6, 48)
    as_ids = complete(server, prompt=[[BOS, *tokenize(server, prompt)] for prompt in prompts])
    assert [choice.text for choice in as_ids.choices] == expected[::2]


def test_a_seed_repeats_and_choices_differ(server):
    def sample(seed):
        return [tuple(choice.token_ids) for choice in complete(server, temperature=1, seed=seed, n=3).choices]

    assert sample(7) == sample(7) != sample(8)
    assert len(set(sample(7))) == 3


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_truncation_reaches_the_sampler(server, narrowing):
    assert complete(server, narrowing, temperature=2).choices == complete(server).choices


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}]
)
def test_penalties_reach_the_sampler(server, penalty):
    plain, penalised = (
        set(complete(server, extra, max_tokens=150).choices[0].token_ids) for extra in ({}, penalty)
    )
    assert len(penalised) > len(plain)


def test_echo_scores_the_prompt_as_generation_did(server):
    letter = tokenize(server, "x")[0]
    generated = complete(server, prompt="y" * 40, logit_bias={letter: 100}, logprobs=2, max_tokens=3).choices[
        0
    ]
    echoed = complete(server, prompt="y" * 40 + "xxx", echo=True, logprobs=2, max_tokens=0)
    scores = echoed.choices[0].logprobs
    assert (echoed.choices[0].text, echoed.usage.completion_tokens) == ("y" * 40 + "xxx", 0)
    assert (scores.tokens[:2], scores.token_logprobs[0], scores.text_offset) == (
        ["<s>", "y"],
        None,
        [0, *range(43)],
    )
    assert scores.token_logprobs[-3:] == generated.logprobs.token_logprobs
    assert complete(server, echo=True, logit_bias={letter: 100}, max_tokens=2).choices[0].text == "Helloxx"


def test_choices_share_one_scoring_of_their_prompt(server):
    before = server.metric("vllm:iteration_tokens_total_sum")
    chunks = list(complete(server, prompt="q" * 64, echo=True, logprobs=1, n=3, max_tokens=1, stream=True))
    assert [len(chunk.choices[0].logprobs.tokens) for chunk in chunks] == [66] * 3
    assert server.metric("vllm:iteration_tokens_total_sum") - before == 65 + 2


def test_chat_logprobs_give_each_tokens_bytes(server):
    content = (
        chat(server, extra_body=spelling("é"), logprobs=True, top_logprobs=3).choices[0].logprobs.content
    )
    assert bytes(byte for entry in content[:4] for byte in entry.bytes).decode() == '"é"'
    assert all(
        len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob >= entry.logprob for entry in content
    )


def test_a_json_schema_is_followed(server):
    class Grade(BaseModel):
        passed: bool
        label: Literal["good", "bad"]

    response = server.openai.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Grade, n=4, seed=1
    )
    assert all(isinstance(choice.message.parsed, Grade) for choice in response.choices)
    closing = {tokenize(server, "}")[0]: 100}
    assert (
        json.loads(
            chat(server, response_format={"type": "json_object"}, logit_bias=closing)
            .choices[0]
            .message.content
        )
        == {}
    )


def test_usage_reports_cached_tokens_within_a_salt(server):
    def cached(salt):
        return complete(
            server, {"cache_salt": salt}, prompt="z" * 50
        ).usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 48, 0]


def test_the_models_own_defaults_apply_until_overridden(server, tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    greedy = chat(server, max_tokens=5).choices[0].message.content
    with serving(folder) as other:
        assert chat(other, temperature=5).choices[0].message.content == greedy
        assert (
            chat(other, temperature=5, seed=0, extra_body={"top_k": VOCAB}).choices[0].message.content
            != greedy
        )


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").max_model_len == 4096
    with pytest.raises(openai.NotFoundError, match="use tiny"):
        complete(server, model="other")


def test_an_api_key_guards_all_but_probes_and_metrics(tiny_model):
    with serving(tiny_model, api_key="sesame") as guarded:
        assert [guarded.call("GET", path).status for path in ("/health", "/ready", "/metrics")] == [200] * 3
        for path in (
            "/v1/completions",
            "/v1/chat/completions",
            "/v1/models",
            "/tokenize",
            "/detokenize",
            "/other",
        ):
            assert [guarded.call("POST", path, {}, token=token).status for token in (None, "wrong")] == [
                401,
                401,
            ]
        assert guarded.openai.with_options(api_key="sesame").models.list().data
        assert guarded.call("GET", "/admin/knobs", token="sesame").status == 401


def test_tokenize_counts_far_past_the_context_up_to_its_own_limit(server):
    assert len(tokenize(server, "a b " * 25_000)) >= 50_000
    assert "/tokenize counts up to" in server.call("POST", "/tokenize", {"prompt": "a b " * 500_000}).text
