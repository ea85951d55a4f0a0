"""Drafts change how many steps an answer takes, and nothing else."""

import math
import random
import shutil
from collections import Counter
from itertools import product

import pytest
import torch
import transformers
from scipy.stats import chisquare

from setpoint_engine.core.config import Preemption
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.speculation import Method, Speculation
from testkit.engines.agents import Script, write_agent
from testkit.engines.checkpoints import editing_tensors, llama2_tokenizer, write_adapter, write_checkpoint
from testkit.engines.serving import generate, make_engine, output_of, run_until_idle, serving, submit

NGRAM = Speculation(Method.NGRAM)
FEW = dict.fromkeys(("70", "71", "72"), 30)  # a bias that makes an answer repeat itself


def drafted_by(folder):
    return Speculation(Method.DRAFT, str(folder))


@pytest.fixture(scope="module")
def near_copy(tiny_model, tmp_path_factory):
    """It agrees with the model on some tokens only."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("draft") / "model")
    torch.manual_seed(0)
    with editing_tensors(folder) as tensors:
        tensors["lm_head.weight"] += 0.05 * torch.randn_like(tensors["lm_head.weight"])
    return folder


@pytest.fixture(params=Method)
def speculation(request, near_copy):
    return NGRAM if request.param is Method.NGRAM else drafted_by(near_copy)


def totals(steps):
    records = [step.drafts for step in steps if step and step.drafts]
    return sum(sum(each.drafted) for each in records), sum(sum(each.accepted) for each in records)


@pytest.mark.parametrize("preemption", [Preemption.RECOMPUTE, Preemption.SWAP])
def test_tokens_equal_those_of_each_request_alone_with_no_drafts(tiny_model, speculation, preemption):
    """Under random arrivals and knobs, with a prefix cache and preemption, in a pool that starts as NaN."""
    rng = random.Random(preemption.value)
    shared = rng.choices(range(3, 250), k=24)
    requests = [
        {
            "prompt": shared[: rng.randint(0, 24)] + rng.choices(range(3, 250), k=rng.choice([1, 17])),
            "max_tokens": rng.randint(1, 40),
            "temperature": rng.choice([0, 1.0]),
            "top_p": rng.choice([1, 0.8]),
            "frequency_penalty": rng.choice([0, 0.2]),
            "repetition_penalty": rng.choice([1, 1.01]),
            "logit_bias": rng.choice([{}, FEW]),
            "stop_token_ids": rng.choice([[], [], [72]]),
            "n": rng.choice([1, 1, 3]),
            "seed": 7,
        }
        for _ in range(20)
    ]
    quiet = make_engine(tiny_model, prefix_caching=False)
    alone = [generation for fields in requests for generation in submit(quiet, **fields)]
    run_until_idle(quiet)

    busy = make_engine(
        tiny_model, block_size=4, max_blocks=36, preemption=preemption, speculation=speculation
    )
    busy.steps.runner.cache.tensor.fill_(math.nan)
    together, steps = [], []
    for revision, fields in enumerate(requests):
        together += submit(busy, **fields)
        budget, drafts = rng.randint(8, 40), rng.choice([0, 3, 16])
        busy.steps.set_knobs(Knobs(rng.randint(3, 8), budget, rng.randint(1, budget), 0.9, drafts), revision)
        steps += [busy.steps.turn().step for _ in range(rng.randint(0, 6))]
    busy.steps.set_knobs(Knobs(8, 40, 40, 0.9, 4), len(requests))
    drafted, accepted = totals(steps + run_until_idle(busy))

    assert list(map(output_of, together)) == list(map(output_of, alone))
    assert 20 < accepted < drafted
    assert any(each.request.preemptions for each in together)
    assert any(each.request.cached_tokens for each in together)
    assert busy.steps.scheduler.kv.pool.used == 0


def test_sampled_answers_follow_the_models_distribution(tiny_model, speculation):
    """Every answer of four tokens out of two, against its probability by Transformers."""
    prompt, allowed, temperature = [70, 71, 70, 70, 71, 71], [70, 71], 3.0
    answers = list(product(allowed, repeat=4))
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
        logits = reference(torch.tensor([[*prompt, *each] for each in answers])).logits[:, -5:-1, allowed]
    chosen = (torch.tensor(answers) == allowed[1]).long()[:, :, None]
    expected = (logits.double() / temperature).softmax(-1).gather(2, chosen).prod(1)[:, 0]

    engine = make_engine(tiny_model, speculation=speculation)
    fields = {"prompt": prompt, "max_tokens": 4, "temperature": temperature, "n": 100}
    fields["logit_bias"] = dict.fromkeys(map(str, allowed), 100)
    generations = [each for seed in range(15) for each in submit(engine, **fields, seed=seed)]
    drafted, accepted = totals(run_until_idle(engine))
    counts = Counter(tuple(output_of(each)) for each in generations)
    assert 300 < accepted < drafted - 30
    assert chisquare([counts[each] for each in answers], expected * len(generations)).pvalue > 0.001


@pytest.mark.parametrize("preemption", [Preemption.RECOMPUTE, Preemption.SWAP])
def test_a_model_that_drafts_for_itself_is_always_right(tiny_model, preemption):
    """So its own KV is right too: after a prefix hit, a preemption, a pause, and a prompt past the budget."""
    settings = {"kernels": "reference", "block_size": 4, "max_blocks": 24, "preemption": preemption}
    engine = make_engine(tiny_model, budget=16, speculation=drafted_by(tiny_model), **settings)
    requests = [{"prompt": [*range(3, 30), last], "max_tokens": 30} for last in (40, 41, 42, 43)]
    generations, steps = [submit(engine, **fields)[0] for fields in requests], []
    for drafts in (4, 4, 4, 4, 4, 0, 0, 2, 0, 4):
        engine.steps.set_knobs(Knobs(16, 16, 16, 0.9, drafts), 0)
        steps.append(engine.steps.turn().step)
    drafted, accepted = totals(steps + run_until_idle(engine))
    assert accepted == drafted > 40
    assert any(each.request.preemptions for each in generations) and generations[-1].request.cached_tokens


def test_a_window_and_the_longest_length_hold(tmp_path, speculation):
    folder = write_checkpoint(tmp_path, "mistral", sliding_window=6)
    requests = [{"prompt": [70, 71, 72] * 3, "max_tokens": 31, "logit_bias": FEW}]
    settings = {"block_size": 2, "max_model_len": 40}
    tokens, steps = generate(make_engine(folder, speculation=speculation, **settings), requests)
    assert tokens == generate(make_engine(folder, **settings), requests)[0]
    assert totals(steps)[1] > 3 and max(step.blocks for step in steps) <= 8


def test_a_request_past_the_draft_models_length_goes_on_without_it(tiny_model, tmp_path):
    draft = write_checkpoint(tmp_path, max_position_embeddings=16, vocab_size=260)
    requests = [{"prompt": [5, 265, 7], "max_tokens": 30}]
    tokens, steps = generate(make_engine(tiny_model, speculation=drafted_by(draft)), requests)
    assert tokens == generate(make_engine(tiny_model), requests)[0]
    assert totals(steps[:5])[0] > 0 == totals(steps[-5:])[0]


def test_answers_over_http_are_the_same_with_the_knob_at_0(tiny_model, speculation, tmp_path):
    write_adapter(tmp_path, tiny_model)
    common = {"prompt": "defdeffed", "max_tokens": 30, "ignore_eos": True, "logit_bias": FEW}
    schema = {"type": "array", "items": {"const": "abcabc"}, "minItems": 4}
    cases = [
        {"logprobs": 2, "echo": True},
        {"temperature": 1, "seed": 1, "n": 3, "stop": ["ded", "ff"], "min_tokens": 6},
        {
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            "ignore_eos": False,
        },
        {"model": "tuned"},
    ]
    with serving(tiny_model, speculation=speculation, adapters={"tuned": str(tmp_path)}) as server:

        def answers():
            return [server.complete(**common | each).json["choices"] for each in cases]

        def counted(name):
            return server.metric(f"vllm:spec_decode_num_{name}_total")

        assert server.knobs()["numSpeculativeTokens"] == 4
        with_drafts, drafted = answers(), counted("draft_tokens")
        assert 0 < counted("drafts") < drafted > counted("accepted_tokens")
        assert counted("accepted_tokens") == counted("accepted_tokens_per_pos") > 10
        assert server.set_knobs(numSpeculativeTokens=0).json["numSpeculativeTokens"] == 0
        assert answers() == with_drafts and counted("draft_tokens") == drafted
        assert [server.set_knobs(numSpeculativeTokens=each).status for each in (17, -1, None)] == [400] * 3


def test_a_grammar_that_begins_within_a_draft_binds_the_rest_of_it(tmp_path):
    """The prompt has a call to another function, so that is what lookup drafts and the model wishes for."""
    folder = write_agent(tmp_path, "hermes")
    wrong = 'Now <tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "right", "parameters": {"type": "object"}}}]
    body = {"messages": [{"role": "user", "content": wrong}], "tools": tools, "temperature": 0}
    with serving(folder, speculation=NGRAM, drafts=16) as server:
        Script(server.engine, in_the_decoder=True).wish(wrong)
        answer = server.call("POST", "/v1/chat/completions", body | {"max_tokens": 80}).json
        assert answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "right"
        assert server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="2") > 0


def test_the_draft_models_blocks_count_in_the_memory_plan(tiny_model, near_copy):
    plain, drafting = (make_engine(tiny_model, speculation=each) for each in (None, drafted_by(near_copy)))
    assert drafting.config.memory.bytes_per_block == 2 * plain.config.memory.bytes_per_block


def test_what_cannot_speculate_is_refused_by_name(tiny_model, tmp_path, server):
    llama2_tokenizer().save(str(write_checkpoint(tmp_path) / "tokenizer.json"))
    with pytest.raises(SettingError, match=f"draft model '{tmp_path}' has another vocabulary"):
        make_engine(tiny_model, speculation=drafted_by(tmp_path))
    with pytest.raises(SettingError, match=r"draft model '/nowhere': .* is not a folder"):
        make_engine(tiny_model, speculation=drafted_by("/nowhere"))
    with pytest.raises(SettingError, match="numSpeculativeTokens needs --speculative-config"):
        make_engine(tiny_model, drafts=2)
    assert "started with speculative decoding" in server.set_knobs(numSpeculativeTokens=2).text
    assert len(server.knobs()) == 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"model": "[ngram]", "prompt_lookup_max": 1}', Speculation(Method.NGRAM, None, None, 1, 1)),
        ('{"model": "a", "num_speculative_tokens": 2}', Speculation(Method.DRAFT, "a", None, 2, 8, 2)),
        ('{"method": "draft", "model": "a", "revision": null}', Speculation(Method.DRAFT, "a")),
        ('{"method": "eagle", "model": "a"}', "for 'eagle', set `runtime: vllm`"),
        ('{"method": "ngram", "model": "a"}', "not 'model'"),
        ('{"method": "ngram", "prompt_lookup_min": 0}', "from 1 to prompt_lookup_max"),
        ('{"method": "ngram", "num_speculative_tokens": true}', "must be a whole number"),
        ("{}", "needs a method or a model"),
        ("ngram", "must be a JSON object"),
    ],
)
def test_vllms_speculative_config(text, expected):
    if isinstance(expected, str):
        with pytest.raises(SettingError, match=expected):
            Speculation.parse(text)
    else:
        assert Speculation.parse(text) == expected
