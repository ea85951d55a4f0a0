"""Transformers on one workload, with no HTTP. Reads a job as JSON; prints tokens/s."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, logging

STATIC_BATCH = 8
PAGE = 32
WARM_UP = [(16, 8)]


def random_tokens(*size):
    return torch.randint(1000, 30000, size)


def static_seconds(model, lengths):
    for batches in (WARM_UP, lengths):
        start = time.perf_counter()
        for batch in torch.tensor(batches).split(STATIC_BATCH):
            prompts, answers = batch.T
            width, steps = int(prompts.max()), int(answers.max())
            model.generate(
                random_tokens(len(prompts), width),
                attention_mask=(torch.arange(width) >= width - prompts[:, None]).long(),
                max_new_tokens=steps,
                min_new_tokens=steps,
                do_sample=False,
            )
    return time.perf_counter() - start


def continuous_seconds(model, lengths):
    # Room for every request at once. Its attention is dense across a step, so short steps suit it.
    pages = 2 * sum(-(-sum(pair) // PAGE) for pair in lengths) + 16
    batching = ContinuousBatchingConfig(page_size=PAGE, num_blocks=pages, max_batch_tokens=256)
    generation = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=1)
    with model.continuous_batching_context_manager(
        generation, continuous_batching_config=batching
    ) as manager:
        for requests in (WARM_UP, lengths):
            start = time.perf_counter()
            for prompt, answer in requests:
                manager.add_request(random_tokens(prompt).tolist(), max_new_tokens=answer, eos_token_id=-1)
            results = [manager.get_result(timeout=3600) for _ in requests]
            seconds = time.perf_counter() - start
            if sorted(len(each.generated_tokens) for each in results if each) != sorted(
                n for _, n in requests
            ):
                sys.exit("Transformers' continuous batching didn't finish every request")
    return seconds


def main():
    job = json.load(sys.stdin)
    logging.disable_progress_bar()
    torch.set_num_threads(job["threads"])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"]))
    seconds = {"static": static_seconds, "continuous": continuous_seconds}[job["batching"]](
        model, job["lengths"]
    )
    print(sum(answer for _, answer in job["lengths"]) / seconds)


if __name__ == "__main__":
    main()
