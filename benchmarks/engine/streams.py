"""Many streams of chat from one thread, read so cheaply that the client takes little from the server."""

import json
import random
import socket
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple
from urllib.parse import urlsplit

# Qwen2.5-Instruct's generation_config.json has a penalty, and Llama 3's has top-p with no top-k.
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05, "frequency_penalty": 0.1}
_SWEEP_SECONDS, _PATIENCE_SECONDS = 0.02, 300
_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"


class Streamed(NamedTuple):
    tokens_per_second: float
    tokens_per_write: float  # above 1, the server fell behind and sent several together


def stream(url, prompts, *, tokens_each, max_tokens):
    """Times so many tokens a stream, from when every stream has had one. None may end before that."""
    address = urlsplit(url)
    with ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection((address.hostname, address.port))) for _ in prompts
        ]
        for connection, prompt in zip(connections, prompts, strict=True):
            connection.sendall(_request(prompt, max_tokens))
            connection.setblocking(False)
        silent, deadline = set(connections), time.monotonic() + _PATIENCE_SECONDS
        while silent:
            silent -= {each for each, data in _sweep(connections, deadline) if b"data: " in data}
        tokens, writes, start = 0, 0, time.monotonic()
        while tokens < tokens_each * len(prompts):
            for _, data in _sweep(connections, deadline):
                tokens, writes = tokens + data.count(b"data: "), writes + data.count(b"\n\n\r\n")
        return Streamed(tokens / (time.monotonic() - start), tokens / max(1, writes))


def random_prompts(count, tokens, vocab_size):
    """For a random checkpoint. They are never the same twice, so the prefix cache doesn't help."""
    words = [f"w{token}" for token in range(vocab_size)]
    return [" ".join(random.choices(words, k=tokens)) for _ in range(count)]


def _request(prompt, max_tokens):
    fields = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    body = json.dumps(fields | SAMPLING | {"stream": True, "ignore_eos": True}).encode()
    return _HEAD % len(body) + body


def _sweep(connections, deadline):
    assert time.monotonic() < deadline, f"the streams took over {_PATIENCE_SECONDS} s"
    time.sleep(_SWEEP_SECONDS)
    for connection in connections:
        with suppress(BlockingIOError):
            data = connection.recv(1 << 16)
            assert data and b"[DONE]" not in data and b'{"error"' not in data, f"it ended: {data[-300:]}"
            yield connection, data
