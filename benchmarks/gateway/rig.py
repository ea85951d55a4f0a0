"""Gateways and clients for the cases."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass

import aiohttp
import psutil

from setpoint_gateway.config import GatewayConfig
from testkit.engines.mock import MODEL
from testkit.processes import running


@contextmanager
def gateway(folder, env=None, **settings):
    """The real `setpoint gateway`."""
    path = folder / f"gateway-{time.monotonic_ns()}.json"
    path.write_text(GatewayConfig(**settings).model_dump_json(exclude_defaults=True))
    with running("gateway", "--config", path, env=env) as server:
        yield server


def cpu_seconds(pid):
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children(recursive=True)))


def session(connections=0):
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=connections), timeout=aiohttp.ClientTimeout(total=600)
    )


@dataclass
class Answer:
    status: int
    first_token: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0


async def chat(client, url, tokens, headers=None, model=MODEL, on_data=lambda data: None):
    """A stream, with the engine's own count of it."""
    body = {
        "model": model,
        "messages": [{"role": "user", "content": "Tell me a story."}],
        "max_tokens": tokens,
    }
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, tail = time.perf_counter(), b""
    async with client.post(f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
        answer = Answer(reply.status)
        async for data in reply.content.iter_any():
            answer.first_token = answer.first_token or time.perf_counter() - began
            on_data(data)
            tail = tail[-1000:] + data
    if answer.status == 200:
        usage = json.loads(next(e for e in reversed(tail.split(b"data: ")) if b'"prompt_tokens"' in e))[
            "usage"
        ]
        answer.prompt_tokens, answer.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
    return answer
