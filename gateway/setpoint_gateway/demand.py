"""What a request will ask of an engine, as far as its body shows. The engine is the one to validate it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json, to_json

# A prefix is matched in blocks of about this many tokens.
BLOCK_TOKENS = 32
BYTES_PER_TOKEN = 4
_MOST_BLOCKS = 4096
_MOST_SEQUENCES = 1024
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
# Parsing holds up every stream, so a body with more parts than this goes by its size.
_MOST_CONTAINERS, _MOST_VALUES = 1 << 14, 1 << 18
_CONVERSATION = ("system", "instructions", "messages", "input")
_TEXT_OF_A_PART = ("role", "text", "content", "output")  # so an image's data isn't taken for text
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_POOLED = ("input", "documents", "text_2", "messages")


@dataclass(frozen=True, slots=True)
class Demand:
    sequences: int = 1
    prompt_tokens: int = 0  # exact for token ids, a guess for text
    is_text: bool = False
    max_tokens: int | None = None  # for each sequence
    blocks: Sequence[int] = ()  # hashes, each of the whole prefix up to its block
    usage_options: bytes = b""  # for a stream that doesn't ask for its usage, stream_options that do


LOOK_UP = Demand(sequences=0)


def read_demand(body: bytes, tenant: str, *, is_pooling: bool = False) -> Demand:
    """Pooling, such as embedding and reranking, reads its prompts and generates nothing."""
    by_size = Demand(prompt_tokens=len(body) // BYTES_PER_TOKEN)
    if body.count(b"{") + body.count(b"[") > _MOST_CONTAINERS or body.count(b",") > _MOST_VALUES:
        return by_size
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), cache_strings=False)
        by_size = replace(by_size, usage_options=_usage_options(fields))
        given = _pooled_prompts(fields) if is_pooling else _prompts(fields)
        prompts = [each.encode() if isinstance(each, str) else array("I", each).tobytes() for each in given]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        return by_size  # a server may still take it
    asked = 1 if is_pooling else next(filter(None, (_count(fields.get(name)) for name in _LIMITS)), None)
    return Demand(
        sequences=min(len(prompts) * (_count(fields.get("n")) or 1), _MOST_SEQUENCES),
        prompt_tokens=sum(map(len, prompts)) // BYTES_PER_TOKEN,
        is_text=isinstance(given[0], str),
        max_tokens=asked or (None if _is_conversation(fields) else _COMPLETION_TOKENS),
        blocks=_hash_blocks(prompts[0], hash((tenant, str(fields.get("cache_salt") or "")))),
        usage_options=by_size.usage_options,
    )


def asking_for_usage(body: bytes, demand: Demand) -> bytes:
    """Of two fields with one name, the last counts."""
    return b'%b,"stream_options":%b}' % (body.rstrip().removesuffix(b"}"), demand.usage_options)


def _usage_options(fields: Any) -> bytes:
    options = fields.get("stream_options") or {}
    is_silent = fields.get("stream") and not options.get("include_usage")
    return to_json(options | {"include_usage": True}) if is_silent else b""


def _is_conversation(fields: Any) -> bool:
    return bool(fields.get("messages") or fields.get("input"))


def _prompts(fields: Any) -> list[Any]:
    if _is_conversation(fields):
        if "prompt" in fields:
            raise ValueError("which of the two a server reads depends on the route")
        return [_text([fields.get(name) for name in _CONVERSATION])]
    return _one_or_many(fields["prompt"])


def _pooled_prompts(fields: Any) -> list[Any]:
    given = next((fields[name] for name in _POOLED if fields.get(name)), None)
    query = _text(fields.get("query") or fields.get("text_1"))
    return [each if _is_ids(each) else query + _text(each) for each in _one_or_many(given)]


def _one_or_many(prompt: Any) -> list[Any]:
    is_many = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    return list(prompt[:_MOST_SEQUENCES]) if is_many else [prompt]


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and isinstance(prompt[0], int)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return f"{content}\n"
    if isinstance(content, dict):
        return _text([content[name] for name in _TEXT_OF_A_PART if name in content])
    return "" if content is None else "".join(map(_text, content))


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**31 else None


def _hash_blocks(prompt: bytes, chained: int) -> Sequence[int]:
    size, hashes = BLOCK_TOKENS * BYTES_PER_TOKEN, array("q")
    for end in range(size, min(len(prompt), size * _MOST_BLOCKS) + 1, size):
        chained = hash((chained, prompt[end - size : end]))
        hashes.append(chained)
    return hashes
