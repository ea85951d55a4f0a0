"""Engines that cost next to nothing, and speak as a vLLM with the plugin does.

All of an engine's streams get a token in each step.
"""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

import uvloop
from aiohttp import web

from testkit.processes import ROOT, free_port, kill_tree, status_of, wait_for

MODEL = "mock"
_HEAD = (
    '{"id":"chatcmpl-8c1f0d2e6b7a4c59","object":"chat.completion.chunk","created":1798761600,"model":"mock",'
)
_CHOICE = (
    '"choices":[{"index":0,"delta":{"content":"%s"},"logprobs":null,"finish_reason":%s,"token_ids":null}]}'
)
_WORDS = (
    " The",
    " lighthouse",
    " keeper",
    ",",
    " who",
    " had",
    " never",
    " left",
    ".",
    "\\n\\n",
    " One",
    " night",
)
_TOKENS = [f"data: {_HEAD}{_CHOICE % (word, 'null')}\n\n".encode() for word in _WORDS]
_LAST_TOKEN = ("data: " + _HEAD + _CHOICE % (".", '"length"') + "\n\n").encode()
_LARGE_BYTES = 1 << 20


class MockEngine:
    """A prompt has a token for each four bytes of its body."""

    def __init__(self, step, seats):
        self.step, self.seats, self.open = step, seats, {}
        self._tick = None

    async def ready(self, _):
        requests = [[name, priority, 1, True, 0, sent] for name, (priority, sent) in self.open.items()]
        load = {"gateway_only": True, "max_num_seqs": self.seats, "token_budget": 8192, "kv_tokens": 10**6}
        load |= {"prefill_tokens_per_second": 5e4, "kv_usage": 0.5, "is_short_of_memory": False}
        return web.json_response(
            load | {"requests": requests, "sends_usage": False, "most_body_bytes": 32 << 20}
        )

    async def chat(self, request):
        size, parts = 0, []
        async for part in request.content.iter_any():
            size, parts = size + len(part), [*parts, part][: 1 if size > _LARGE_BYTES else None]
        asked = json.loads(b"".join(parts)) if size <= _LARGE_BYTES else {"max_tokens": 20}
        tokens, name = asked["max_tokens"], request.headers.get("X-Request-Id") or str(id(request))
        usage = {"prompt_tokens": size // 4, "completion_tokens": tokens, "total_tokens": size // 4 + tokens}
        self.open[name] = progress = [int(request.headers.get("X-Setpoint-Priority", 0)), 0]
        try:
            if asked.get("stream"):
                return await self._stream(request, progress, usage, asked.get("stream_options") or {})
            for _ in range(tokens):
                await self._next_step()
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": " word"},
                "finish_reason": "length",
            }
            return web.json_response({"id": "chatcmpl-1", "choices": [choice], "usage": usage})
        finally:
            del self.open[name]

    async def _stream(self, request, progress, usage, options):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            for progress[1] in range(1, usage["completion_tokens"] + 1):
                await self._next_step()
                is_last = progress[1] == usage["completion_tokens"]
                await response.write(_LAST_TOKEN if is_last else _TOKENS[progress[1] % len(_TOKENS)])
            counts = f'data: {_HEAD}"choices":[],"usage":{json.dumps(usage)}}}\n\n' * bool(
                options.get("include_usage")
            )
            await response.write_eof(f"{counts}data: [DONE]\n\n".encode())
        return response

    async def _next_step(self):
        if not self.step:
            return
        if not self._tick or self._tick.is_set():
            self._tick = asyncio.Event()
            asyncio.get_running_loop().call_later(self.step, self._tick.set)
        await self._tick.wait()


@asynccontextmanager
async def mock_engine(step=0.0, seats=1024, port=0):
    """In this process. Yields its URL."""
    engine, app = MockEngine(step, seats), web.Application()
    app.add_routes([web.get(path, engine.ready) for path in ("/ready", "/health")])
    app.add_routes([web.post("/v1/chat/completions", engine.chat)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    listener = socket.create_server(("127.0.0.1", port))
    await runner.setup()
    await web.SockSite(runner, listener, backlog=2048).start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await runner.cleanup()


@contextmanager
def mock_engines(count, step, seats=1024):
    """In a process of their own. Yields their URLs."""
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    flags = [f"--step={step}", f"--seats={seats}", *map(str, ports)]
    process = subprocess.Popen([sys.executable, "-m", __name__, *flags], cwd=ROOT)
    try:
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        wait_for(lambda: status_of(f"{urls[-1]}/ready") == 200, "the mock engines")
        yield urls
    finally:
        kill_tree(process)


async def _serve(ports, step, seats):
    async with AsyncExitStack() as stack:
        for port in ports:
            await stack.enter_async_context(mock_engine(step, seats, port))
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ports", type=int, nargs="+")
    parser.add_argument("--step", type=float, required=True)
    parser.add_argument("--seats", type=int, required=True)
    args = parser.parse_args()
    uvloop.run(_serve(args.ports, args.step, args.seats))
