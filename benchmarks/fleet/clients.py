"""Clients that stream answers and time them from when each request was due.

They parse only an answer's last event. `setpoint bench`'s client parses every one, which at a simulated
fleet's token rate would take the processor from what is being measured.
"""

import asyncio
import json
import math
import random
import time
from dataclasses import dataclass

import aiohttp

from setpoint_tuner.load.run import open_session
from testkit.engines.gateways import key_of

TOKEN_IDS = range(3, 259)


@dataclass
class Answer:
    due: float
    prompt_tokens: int
    status: int = 0
    first_token: float = math.inf  # seconds from `due`, as is `latency`
    latency: float = math.inf  # infinite unless the answer came whole
    output_tokens: int = 0
    cached_tokens: int = 0

    @property
    def is_whole(self):
        return self.latency < math.inf

    def meets(self, targets):
        limits = (targets.time_to_first_token or math.inf, targets.latency or math.inf)
        return self.is_whole and self.first_token <= limits[0] and self.latency <= limits[1]


def new_session():
    return open_session(None, patience=3600)


def mix(prompts, outputs, seed=0):
    """Endless requests that share no prefix, with lengths drawn evenly from these ranges."""
    lengths, text = random.Random(seed), random.Random()
    while True:
        yield text.choices(TOKEN_IDS, k=lengths.randint(*prompts)), lengths.randint(*outputs)


async def ask(session, url, prompt, max_tokens, *, tenant=None, due=None, model=None):
    answer = Answer(due or time.monotonic(), len(prompt))
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}} | ({"model": model} if model else {})
    try:
        async with session.post(f"{url}/v1/completions", json=body, headers=key_of(tenant)) as reply:
            answer.status, tail = reply.status, b""
            async for data in reply.content.iter_any():
                if reply.status == 200:
                    answer.first_token = min(answer.first_token, time.monotonic() - answer.due)
                    tail = (tail + data)[-2048:]
    except aiohttp.ClientError:
        return answer
    if tail.endswith(b"data: [DONE]\n\n"):
        usage = json.loads(tail.split(b"\n\n")[-3].removeprefix(b"data: "))["usage"]
        answer.latency = time.monotonic() - answer.due
        answer.output_tokens = usage["completion_tokens"]
        answer.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return answer


async def replay(schedule, urls, *, tenant=None, model=None):
    """`schedule` gives (seconds from now, prompt, max_tokens). Requests go to `urls` in turn."""
    start, answers = time.monotonic(), []
    async with new_session() as session:
        for index, (offset, prompt, max_tokens) in enumerate(schedule):
            await asyncio.sleep(start + offset - time.monotonic())
            asking = ask(
                session,
                urls[index % len(urls)],
                prompt,
                max_tokens,
                tenant=tenant,
                due=start + offset,
                model=model,
            )
            answers.append(asyncio.create_task(asking))
        return await asyncio.gather(*answers)


def poisson(requests, rate, seconds, seed=0):
    gaps, offset = random.Random(seed), 0.0
    while (offset := offset + gaps.expovariate(rate)) < seconds:
        yield offset, *next(requests)


async def closed_loop(url, requests, clients, seconds, *, tenant=None):
    """The answers that ended in time. Each client asks again as soon as it has one."""
    answers = []

    async def client():
        while True:
            answers.append(await ask(session, url, *next(requests), tenant=tenant))

    async with new_session() as session:
        tasks = [asyncio.create_task(client()) for _ in range(clients)]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return answers


async def capacity(url, requests, clients, seconds, warm_up=4):
    """Requests a second, with a queue always standing."""
    since = time.monotonic() + warm_up
    answers = await closed_loop(url, requests, clients, warm_up + seconds)
    return sum(each.is_whole and each.due + each.latency > since for each in answers) / seconds
