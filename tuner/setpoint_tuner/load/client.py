"""Sends one request of given lengths to any OpenAI-compatible server, and times each piece of its answer."""

import json
import math
import random
import time
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import Any, Literal

import aiohttp
from aiohttp.http_exceptions import LineTooLong

from setpoint_tuner.workload import Arrival

Style = Literal["tokens", "text", "chat"]
_STYLES: tuple[Style, ...] = ("tokens", "text", "chat")
_IDS = range(10, 250)  # in every vocabulary
# Each is one token in the common tokenizers.
_WORDS = ("time", "year", "day", "way", "world", "life", "hand", "part", "place", "case", "work", "point")
_GENERATED = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls", "function_call")
_LONGEST_EVENT = 16 << 20
_REFUSALS = ("HTTP 400", "HTTP 404", "HTTP 405", "HTTP 422", "HTTP 500", "stream error")


class BenchError(Exception):
    pass


@dataclass
class Sample:
    sent: float  # when it was due, so that a client that falls behind hides nothing
    stamps: list[float] = field(default_factory=list)  # of the chunks that held tokens
    ended: float | None = None
    error: str | None = None
    output_tokens: int = 0
    has_usage: bool = False  # without it, each chunk is counted as one token
    is_short: bool = False  # it ended before the length that was asked for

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
    fixes_length: bool = True  # by `ignore_eos`, which not every server takes
    # Prompts differ from run to run, or the second would be served from the prefix cache.
    salt: float = field(default_factory=random.random)
    asks_usage: bool = True  # by `stream_options`, which not every server takes either

    async def adapted(self) -> "Client":
        """Learns the model's name, warms the server up, and finds the most exact request that it takes."""
        named, errors = replace(self, model=self.model or await self._first_model()), list[str]()
        styles = _STYLES[_STYLES.index(self.style) :]
        for fixes_length, asks_usage, style in product((True, False), (True, False), styles):
            client = replace(named, style=style, fixes_length=fixes_length, asks_usage=asks_usage)
            error = (await client.send(Arrival(0, 8, 2), Sample(time.monotonic()))).error
            # After these it is there, and such failures are to be counted.
            if error is None or error.startswith(("HTTP 429", "HTTP 502", "HTTP 503", "an empty answer")):
                return client
            errors.append(error)
            if not error.startswith(_REFUSALS):
                break
        if errors[0].startswith(("HTTP 5", "the stream was cut", "stream error")):
            return named
        raise BenchError(f"{self.url} didn't answer a first request: {errors[0]}")

    async def send(self, what: Arrival, sample: Sample) -> Sample:
        route = "chat/completions" if self.style == "chat" else "completions"
        try:
            async with self.session.post(f"{self.url}/v1/{route}", json=self.body(what)) as reply:
                if reply.status == 200:
                    sample.error = await _read_stream(reply, sample, what.output_tokens)
                else:
                    sample.error = f"HTTP {reply.status}: {await complaint_in(reply)}"
        except TimeoutError:
            sample.error = "timeout"
        except aiohttp.ClientError as error:
            sample.error = f"connection: {error or type(error).__name__}"
        except LineTooLong:
            sample.error = f"an event is over {_LONGEST_EVENT >> 20} MiB"
        except (ValueError, AttributeError, TypeError, LookupError, OverflowError, RecursionError):
            sample.error = "the stream isn't OpenAI's"
        sample.ended = time.monotonic()
        return sample

    def body(self, what: Arrival) -> dict[str, Any]:
        choices: Any = _IDS if self.style == "tokens" else _WORDS
        parts: list[Any] = []
        # A hit from a request that isn't in the trace is made by a prefix that all such requests share.
        for name, end in what.spans or [(-1, what.cached_tokens)]:
            size = min(end, what.prompt_tokens) - len(parts)
            parts += random.Random(f"{self.salt}{name}").choices(choices, k=size)
        parts += random.choices(choices, k=what.prompt_tokens - len(parts))
        prompt = parts if self.style == "tokens" else " ".join(parts)
        asked = (
            {"messages": [{"role": "user", "content": prompt}]}
            if self.style == "chat"
            else {"prompt": prompt}
        )
        basic = {"stream": True, "max_tokens": what.output_tokens, "temperature": 0}
        length = {"ignore_eos": True} if self.fixes_length else {}
        usage = {"stream_options": {"include_usage": True}} if self.asks_usage else {}
        return ({"model": self.model} if self.model else {}) | asked | basic | length | usage

    async def _first_model(self) -> str | None:
        try:
            async with self.session.get(f"{self.url}/v1/models") as reply:
                return str((await reply.json(content_type=None))["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            return None  # the first request will show what is wrong, if anything is


async def _read_stream(reply: aiohttp.ClientResponse, sample: Sample, asked: int) -> str | None:
    """Returns what went wrong."""
    is_done, reason, counted, blanks = False, None, 0, list[float]()
    while line := await reply.content.readline(max_line_length=_LONGEST_EVENT):
        now, data = time.monotonic(), line[5:].strip() if line.startswith(b"data:") else b""
        is_done |= data == b"[DONE]"
        if data in (b"", b"[DONE]"):
            continue
        event = json.loads(data)
        if event.get("error"):
            return f"stream error: {_message(event)}"
        counted = max(counted, int((event.get("usage") or {}).get("completion_tokens") or 0))
        for choice in event.get("choices") or ():
            reason, delta = choice.get("finish_reason") or reason, choice.get("delta") or {}
            if choice.get("text") or any(map(delta.get, _GENERATED)):
                sample.stamps.append(now)
            elif sample.stamps or blanks or not delta.get("role"):  # that one only opens the answer
                blanks.append(now)
    if not (is_done or reason):
        return "the stream was cut short"
    # A token may have no text. But blank chunks are tokens only if usage shows one token for every chunk.
    if counted == len(sample.stamps) + len(blanks):
        sample.stamps = sorted(sample.stamps + blanks)
    elif counted and not sample.stamps:
        sample.stamps = [time.monotonic()]
    sample.output_tokens, sample.has_usage = counted or len(sample.stamps), bool(counted)
    sample.is_short = sample.output_tokens < asked and (sample.has_usage or reason != "length")
    return None if sample.stamps else "an empty answer"


async def complaint_in(reply: aiohttp.ClientResponse) -> str:
    try:
        return _message(json.loads(await reply.content.read(4096)))
    except (ValueError, LookupError, TypeError):
        return str(reply.reason)


def _message(body: Any) -> str:
    error = body["error"]
    return " ".join(str(error.get("message") if isinstance(error, dict) else error).split())[:200]
