"""The fixed workloads, and a client that sends them to any OpenAI-compatible server.

Prompts are random ids, so a prefix cache has nothing to share, and every answer runs to its length.
"""

import asyncio
import json
import random
import sys
import time

from setpoint_tuner.load.run import open_session
from testkit.traffic import p95

# How many requests, and the least and most tokens of a prompt.
WORKLOADS = {"single": (4, 64, 64), "chat": (64, 32, 256), "rag": (16, 1000, 2000)}
WARM_UP = [(16, 8)]


def lengths(workload, scale):
    """Of each prompt and its answer. They are the same in every run, and a smaller scale takes the first."""
    (count, least, most), rng = WORKLOADS[workload], random.Random(0)
    requests = range(max(1, round(count * scale)))
    if workload == "single":
        return [(least, 128) for _ in requests]
    return [(rng.randint(least, most), _answer_length(rng)) for _ in requests]


def concurrency(workload, scale):
    return 1 if workload == "single" else len(lengths(workload, scale))


def _answer_length(rng):
    draw = rng.random()
    return rng.randint(20, 60) if draw < 0.6 else rng.randint(100, 250) if draw < 0.9 else 400


def send(url, model, workload, scale):
    return send_lengths(url, model, lengths(workload, scale), concurrency(workload, scale))


def send_lengths(url, model, requests, clients):
    """Output tokens a second, and the p95 of the seconds to a first token."""
    asyncio.run(_send_all(url, model, WARM_UP, 1))
    return asyncio.run(_send_all(url, model, requests, clients))


async def _send_all(url, model, requests, clients):
    unsent, waits, began = iter(requests), [], time.perf_counter()

    async def client():
        for prompt, answer in unsent:
            waits.append(await _complete(session, url, model, prompt, answer))

    async with open_session(None, patience=3600) as session:
        await asyncio.gather(*(client() for _ in range(clients)))
    rate = sum(answer for _, answer in requests) / (time.perf_counter() - began)
    return {"tokens/s": rate, "s to a first token": p95(waits)}


async def _complete(session, url, model, prompt, answer):
    """Returns the wait for the first token."""
    body = {"model": model, "prompt": random.choices(range(1000, 30000), k=prompt), "max_tokens": answer}
    body |= {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    sent, first, tokens = time.perf_counter(), None, 0
    async with session.post(f"{url}/v1/completions", json=body) as reply:
        if reply.status != 200:
            sys.exit(f"{url} answered {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if first is None and event.get("choices"):
                    first = time.perf_counter()
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    if tokens != answer:
        sys.exit(f"{url} gave {tokens} of {answer} tokens")
    return first - sent


if __name__ == "__main__":  # for a benchmark that must stop and start its client
    url, model, workload, scale = sys.argv[1:]
    print(send(url, model, workload, float(scale)))
