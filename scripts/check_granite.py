"""Holds the real Granite mixture of experts to Transformers' greedy float32 tokens. Needs 8 GB of memory."""

import gc
import sys

import torch
import transformers

from testkit.engines.checkpoints import greedy_tokens
from testkit.engines.serving import generate, make_engine

MODEL, NEW_TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 24
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "naïve 🦊 東京 ok",
    '{"city": "Oslo", "population":',
    "Rain fell on the harbour all week, and the boats stayed in. " * 6,
]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a haiku about queues.",
    "What is 17 times 23?",
    "Translate 'good morning' into Spanish.",
    "Explain a mixture of experts to a child.",
]


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = TEXTS + tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = [tokenizer.encode(text) for text in texts]
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = [greedy_tokens(reference, prompt, NEW_TOKENS) for prompt in prompts]
    del reference
    gc.collect()

    # All at once, in chunks, and in so few blocks that some are preempted.
    engine = make_engine(
        MODEL, dtype="float32", max_model_len=256, chunk=40, max_blocks=32, memory_limit=16 << 30
    )
    tokens, steps = generate(engine, [{"prompt": prompt, "max_tokens": NEW_TOKENS} for prompt in prompts])
    for ours, theirs in zip(tokens, expected, strict=True):
        print("equal " if ours == theirs else "DIFFER", repr(tokenizer.decode(ours)))
    print(f"{len(steps)} steps, {sum(step.preemptions for step in steps)} preemptions")
    sys.exit(tokens != expected)


if __name__ == "__main__":
    main()
