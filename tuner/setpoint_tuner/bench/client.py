"""Sends one request of given lengths, and times each piece of its answer."""

import json
import math
import random
import time
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import Any, Literal

import aiohttp

from setpoint_tuner.workload import Arrival

Style = Literal["tokens", "text", "chat"]
_STYLES: tuple[Style, ...] = ("tokens", "text", "chat")
_IDS = range(10, 250)  # in every vocabulary
# Each is one token in the common tokenizers.
_WORDS = ("time", "year", "day", "way", "world", "life", "hand", "part", "place", "case", "work", "point")


class BenchError(Exception):
    pass


@dataclass
class Sample:
    sent: float  # when it was due, so that a client that falls behind hides nothing
    stamps: list[float] = field(default_factory=list)
    ended: float | None = None
    error: str | None = None
    output_tokens: int = 0

    @property
    def latency(self) -> float:
        return math.inf if self.error or self.ended is None else self.ended - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.stamps)]


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    url: str  # without /v1
    model: str | None = None
    style: Style = "tokens"
    fixes_length: bool = True  # by fields that not every server takes
    # Prompts differ from run to run, or the second would be served from the prefix cache.
    salt: float = field(default_factory=random.random)

    async def adapted(self) -> "Client":
        """Learns the model's name, warms the server up, and finds the most exact request that it takes."""
        named, errors = replace(self, model=self.model or await self._first_model()), list[str]()
        for fixes_length, style in product((True, False), _STYLES[_STYLES.index(self.style) :]):
            client = replace(named, style=style, fixes_length=fixes_length)
            error = (await client.send(Arrival(0, 8, 2), Sample(time.monotonic()))).error
            # After these it is there, and such failures are to be counted.
            if error is None or error.startswith(("HTTP 429", "HTTP 502", "HTTP 503")):
                return client
            errors.append(error)
            if not error.startswith(("HTTP 400", "HTTP 404", "HTTP 405", "HTTP 422", "HTTP 500")):
                break
        if errors[0].startswith(("HTTP 5", "the stream was cut", "stream error")):
            return named
        raise BenchError(f"{self.url} didn't answer a first request: {errors[0]}")

    async def send(self, what: Arrival, sample: Sample) -> Sample:
        route = "chat/completions" if self.style == "chat" else "completions"
        try:
            async with self.session.post(f"{self.url}/v1/{route}", json=self._body(what)) as reply:
                if reply.status == 200:
                    sample.error = await _read_stream(reply, sample)
                else:
                    sample.error = f"HTTP {reply.status}: {await _complaint(reply)}"
        except TimeoutError:
            sample.error = "timeout"
        except aiohttp.ClientError as error:
            sample.error = f"connection: {error or type(error).__name__}"
        except (ValueError, AttributeError, TypeError, LookupError):
            sample.error = "the stream isn't OpenAI's"
        sample.ended = time.monotonic()
        return sample

    def _body(self, what: Arrival) -> dict[str, Any]:
        choices: Any = _IDS if self.style == "tokens" else _WORDS
        # A hit from a request that isn't in the trace is made by a prefix that all such requests share.
        spans = [(name, what.prefix_span) for name in what.prefix] or [(-1, what.cached_tokens)]
        parts = [
            part
            for name, size in spans
            for part in random.Random(f"{self.salt}{name}").choices(choices, k=size)
        ]
        parts = parts[: what.prompt_tokens] + random.choices(
            choices, k=max(0, what.prompt_tokens - len(parts))
        )
        prompt = parts if self.style == "tokens" else " ".join(parts)
        asked = (
            {"messages": [{"role": "user", "content": prompt}]}
            if self.style == "chat"
            else {"prompt": prompt}
        )
        basic = {"stream": True, "max_tokens": what.output_tokens, "temperature": 0}
        extra = {"ignore_eos": True, "stream_options": {"include_usage": True}} if self.fixes_length else {}
        return ({"model": self.model} if self.model else {}) | asked | basic | extra

    async def _first_model(self) -> str | None:
        try:
            async with self.session.get(f"{self.url}/v1/models") as reply:
                return str((await reply.json(content_type=None))["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            return None  # the first request will show what is wrong, if anything is


async def _read_stream(reply: aiohttp.ClientResponse, sample: Sample) -> str | None:
    """Returns what went wrong."""
    is_whole, counted, blanks = False, None, list[int]()
    async for line in reply.content:
        if not line.startswith(b"data:"):
            continue
        if (data := line[5:].strip()) == b"[DONE]":
            is_whole = True
            continue
        event = json.loads(data)
        if event.get("error"):
            return f"stream error: {_message(event)}"
        counted = (event.get("usage") or {}).get("completion_tokens", counted)
        for choice in event.get("choices") or ():
            is_whole |= bool(choice.get("finish_reason"))
            delta = choice.get("delta") or {}
            has_content = choice.get("text") or any(value for name, value in delta.items() if name != "role")
            if not has_content and (delta.get("role") or choice.get("finish_reason")):
                blanks.append(len(sample.stamps))
            sample.stamps.append(time.monotonic())
    # Servers open and close with chunks that hold no token. But a token may have no text, so usage decides.
    surplus = len(sample.stamps) - max(1, int(counted or 0))
    for index in reversed(blanks[: max(0, surplus)]):
        del sample.stamps[index]
    sample.output_tokens = int(counted or len(sample.stamps))
    return None if is_whole and sample.stamps else "the stream was cut short"


async def _complaint(reply: aiohttp.ClientResponse) -> str:
    try:
        return _message(json.loads(await reply.content.read(4096)))
    except (ValueError, LookupError, TypeError):
        return str(reply.reason)


def _message(body: Any) -> str:
    error = body["error"]
    return " ".join(str(error.get("message") if isinstance(error, dict) else error).split())[:200]
