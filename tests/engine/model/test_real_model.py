"""In float32, the real model's greedy tokens equal Transformers', however the requests are scheduled."""

import math
import shutil
import statistics
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from setpoint_engine.core.config import Preemption
from setpoint_engine.model.loading.checkpoint import Checkpoint
from testkit.engines.checkpoints import edit_json
from testkit.engines.losses import losses
from testkit.engines.serving import generate, make_engine
from testkit.processes import REAL_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.real_model, pytest.mark.xdist_group("real_model")]

NEW_TOKENS = 20
TEXTS = [
    "A",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "1, 1, 2, 3, 5, 8,",
    "naïve 🦊 東京 ok",
    "SELECT name FROM users WHERE",
    '{"city": "Oslo", "population":',
    "Die Hauptstadt von Österreich ist",
    "   \n\n\t leading whitespace",
    "the " * 31,
    "Dear committee,\n\nI am writing to",
    "∑ over k of 1/k² equals",
    "Rain fell on the harbour all week, and the boats stayed in. " * 6,
    "<html><head><title>",
]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a haiku about queues.",
    "What is 17 times 23?",
    "Translate 'good morning' into Spanish.",
    "List three uses of a paper clip.",
    "Explain paged attention to a child.",
]


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = TEXTS + tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    answers = {}
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        answers[prompt] = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[
            0, ids.shape[1] :
        ].tolist()
    assert len(answers) == 20
    return answers


SCHEDULES = {
    "alone": ({"seqs": 1}, lambda steps: max(step.running for step in steps) == 1),
    "batched": ({}, lambda steps: max(step.decodes for step in steps) >= 18),
    "chunked": (
        {"budget": 24, "chunk": 5},
        lambda steps: any(step.decodes and step.prefill_tokens for step in steps),
    ),
    "recomputed": (
        {"max_blocks": 12, "preemption": Preemption.RECOMPUTE},
        lambda steps: any(s.recomputed_tokens for s in steps),
    ),
    "swapped": (
        {"max_blocks": 12, "preemption": Preemption.SWAP},
        lambda steps: any(step.preemptions for step in steps),
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_greedy_tokens_equal_transformers(expected, schedule):
    settings, ran_as_named = SCHEDULES[schedule]
    engine = make_engine(REAL_MODEL, dtype="float32", kernels="cpu", **settings)
    requests = [{"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": False} for prompt in expected]
    outputs, steps = generate(engine, requests)
    assert outputs == list(expected.values())
    assert ran_as_named(steps)


def test_an_answer_ends_at_the_tokenizers_eos_though_the_configs_name_another(tmp_path):
    checkpoint = Checkpoint(REAL_MODEL)
    checkpoint.tensors()
    folder = shutil.copytree(checkpoint.folder, tmp_path / "model")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=0)
    engine = make_engine(folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = engine.model.chat_template.render(question, {"add_generation_prompt": True})
    (tokens,), _ = generate(engine, [{"prompt": prompt, "max_tokens": 100, "ignore_eos": False}])
    answer, end, after = engine.model.tokenizer.decode(tokens, skip_special_tokens=False).partition(
        "<|im_end|>"
    )
    assert "Paris" in answer and end and not after


def test_int8_keeps_perplexity_within_one_percent():
    text = "\n".join(topics.values())
    wide, narrow = (losses(REAL_MODEL, text, 2, quantization, length=256) for quantization in (None, "int8"))
    assert 0 < abs(math.expm1(statistics.fmean(narrow) - statistics.fmean(wide))) < 0.01
