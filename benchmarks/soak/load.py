"""Several tenants' traffic, good and bad, from a thread of its own."""

import asyncio
import json
import random
import time
from contextlib import closing, contextmanager

import aiohttp

from benchmarks.soak.history import Ending, Request
from benchmarks.soak.judge import ending_of
from testkit.background import in_background
from testkit.engines.agents import byte_token, function

MODEL = "chat"
TENANTS = {
    "search": {"priorityClass": "interactive"},
    "support": {},
    "evals": {"priorityClass": "batch"},
    "guest": {"maxConcurrentRequests": 1},
    "audit": {},  # sends only what is checked against the ledger
}
_HANG_SECONDS = 90
_BURST, _BURST_SECONDS = 6, 2  # in bursts, even a light load queues, so that tuning has something to gain
_ANSWER_TOKENS = (80, 160)  # long enough that waiting for one is a miss
_PROMPTS = 64  # few, so that the prefix cache stops growing early and can't hide a leak
_TOOL_SHARE = 0.1
TOOL_CALL = {
    "tools": [function("lamp", state={"enum": ["on", "off"]})],
    "tool_choice": {"type": "function", "function": {"name": "lamp"}},
    "chat_template_kwargs": {"enable_thinking": False},  # a random model would think for ever
    "max_tokens": 200,
    # It would also pad a call with all the spaces, escapes and optional keys that JSON allows.
    "logit_bias": dict.fromkeys(map(byte_token, b" \t\r\n"), -100)
    | dict.fromkeys(map(byte_token, b",\\"), -50),
}
_BAD = [
    b"",
    b'{"prompt": "Hi"',
    b"\xff\xfe\x00",
    b"[" * 5000,
    b'{"prompt": [-1]}',
    b'{"prompt": [272]}',
    b'{"prompt": "Hi", "max_tokens": -1}',
    b'{"prompt": "Hi", "max_tokens": 1e400}',
    b'{"prompt": "Hi", "temperature": NaN}',
    b'{"prompt": "Hi", "n": 1000000}',
    b'{"prompt": "Hi", "logit_bias": {"99999": 1}}',
    b'{"prompt": "Hi", "model": "<b>\\r\\n\\ud800"}',
    b'{"prompt": {"a": 1}, "stream": true}',
    json.dumps({"prompt": "long " * 2000, "stream": True}).encode(),
]


def key_of(tenant):
    return f"key-of-{tenant}"


def _expected(tenant):
    has_quota = "maxConcurrentRequests" in TENANTS[tenant]
    return (Ending.WHOLE, *[Ending.REFUSED] * has_quota)


class Load:
    def __init__(self, requests, seed):
        self.url = None
        self.open = {}  # requests, by their tasks
        self.is_paused = True
        self._requests, self._random = requests, random.Random(seed)
        self._loop = asyncio.new_event_loop()

    @contextmanager
    def running(self):
        with closing(self._loop), in_background(lambda stop: self._loop.run_until_complete(self._flow(stop))):
            yield self

    def open_long_streams(self, model=MODEL, count=4):
        """Returns when two are under way, so that a fault finds requests in mid-answer on every engine."""

        async def begin():
            begun = [asyncio.Event() for _ in range(count)]
            tasks = [self._ask("search", 300, is_stream=True, model=model, begun=each) for each in begun]
            for task, event in zip(tasks, begun, strict=True):
                task.add_done_callback(lambda _, event=event: event.set())
            await begun[0].wait()
            await begun[1].wait()

        self._run(begin())

    def send_audited(self, count, tokens):
        async def send():
            await asyncio.wait(
                [self._ask("audit", tokens, is_stream=index % 2 == 0) for index in range(count)]
            )

        self._run(send())

    def send_bad_requests(self):
        async def send():
            tasks = [self._start(self._post("support", body, {}), (Ending.REFUSED,)) for body in _BAD]
            good = json.dumps({"prompt": "Hi"}).encode()
            await asyncio.wait([*tasks, self._start(self._post("stranger", good, {}), (Ending.REFUSED,))])

        self._run(send())

    def hang_up(self):
        """While a body is on its way, while queued, in mid-stream and unstreamed."""

        async def half_a_body():
            yield b'{"prompt": "'
            await asyncio.sleep(_HANG_SECONDS)

        async def send():
            tasks = [self._ask("support", 900, is_stream=index % 2 == 0) for index in range(24)]
            tasks += [self._start(self._post("support", half_a_body(), {}), ()) for _ in range(4)]
            for task in tasks:
                self._loop.call_later(self._random.uniform(0.01, 1), task.cancel)
            await asyncio.wait(tasks)

        self._run(send())

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _flow(self, stop):
        # A connection for each request, so that at rest the gateway holds none of ours.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector) as self._session:
            next_burst = 0.0
            while not stop.is_set():
                await asyncio.sleep(0.1)
                # On a machine that can't keep up, a queue that grew for ever would pass for a hang.
                if self.is_paused or time.monotonic() < next_burst or len(self.open) > 3 * _BURST:
                    continue
                next_burst = time.monotonic() + self._random.uniform(0.5, 1.5) * _BURST_SECONDS
                for _ in range(_BURST):
                    (tenant,) = self._random.choices(list(TENANTS), weights=(4, 4, 1, 1, 0))
                    if self._random.random() < _TOOL_SHARE:
                        self._call_a_tool(tenant)
                        continue
                    tokens = self._random.randint(*_ANSWER_TOKENS)
                    self._ask(tenant, tokens, is_stream=self._random.random() < 0.5)
            await asyncio.gather(*self.open, return_exceptions=True)

    def _ask(self, tenant, tokens, *, is_stream, model=MODEL, begun=None):
        body = {"model": model, "prompt": self._question(), "max_tokens": tokens, "stream": is_stream}
        body |= {"ignore_eos": True, "temperature": 0}
        asked = {"is_stream": is_stream, "tokens": tokens}
        return self._start(self._post(tenant, json.dumps(body).encode(), asked, begun), _expected(tenant))

    def _call_a_tool(self, tenant):
        body = TOOL_CALL | {"model": MODEL, "messages": [{"role": "user", "content": self._question()}]}
        sending = self._post(tenant, json.dumps(body).encode(), {"tokens": None}, route="chat/completions")
        return self._start(sending, _expected(tenant))

    def _question(self):
        return f"{self._random.randrange(_PROMPTS)}: a question from a tenant"

    def _start(self, sending, expected):
        async def follow():
            try:
                async with asyncio.timeout(_HANG_SECONDS):
                    await sending(request)
            except aiohttp.ClientError as error:
                request.ending, request.detail = Ending.BROKEN, repr(error)
            except TimeoutError:
                request.ending = Ending.HUNG

        def close(task):
            request.end = time.monotonic()
            if task.cancelled():
                request.ending = Ending.HUNG_UP
            del self.open[task]

        request, task = Request(time.monotonic(), expected), asyncio.create_task(follow())
        self._requests.append(request)
        self.open[task] = request
        task.add_done_callback(close)
        return task

    def _post(self, tenant, body, asked, begun=None, route="completions"):
        async def send(request):
            headers = {"Authorization": f"Bearer {key_of(tenant)}", "Content-Type": "application/json"}
            url = f"{self.url}/v1/{route}?model={MODEL}"  # for bodies that name none
            async with self._session.post(url, data=body, headers=headers) as reply:
                request.id = reply.headers.get("X-Request-Id")
                if begun:
                    begun.set()
                content = await reply.read()
            request.ending = ending_of(reply.status, content, **{"is_stream": False, "tokens": 16} | asked)
            if request.ending is not Ending.WHOLE or request.ending not in request.expected:
                request.detail = f"{reply.status} {content[-200:]!r}"

        return send
