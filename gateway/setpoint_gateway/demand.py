"""What a request will ask of an engine, as far as its body shows. The engine is the one to validate it."""

import json
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from setpoint_gateway.errors import RefusalError

# A prefix is matched in blocks of about this many tokens.
BLOCK_TOKENS = 32
BYTES_PER_TOKEN = 4
_MOST_BLOCKS = 4096
_MOST_SEQUENCES = 1024
_END_CHARACTERS = 1 << 15
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
# Parsing holds up every stream, so a body with more parts than this goes by its size.
_MOST_CONTAINERS, _MOST_VALUES = 1 << 14, 1 << 18
_CONVERSATION = ("system", "instructions", "messages", "input")
# Named, so that an image's data isn't taken for text.
_TEXT_OF_A_PART = ("role", "text", "content", "output", "tool_calls", "function", "name", "arguments")
_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_POOLED = ("input", "documents", "text_2", "messages")
_MODEL = re.compile(
    rb'"model"\s*:\s*("(?:[^"\\]|\\.){1,1024}")'
)  # inside a string, its quotes would be escaped


class Conversation(NamedTuple):
    """Hashes that are the same in every process, and in each of its turns."""

    opening: int
    with_answer: int | None  # the first answer too. None in the first turn


@dataclass(frozen=True, slots=True)
class Demand:
    sequences: int = 1
    prompt_tokens: int = 0  # exact for token ids, a guess for text
    is_text: bool = False
    max_tokens: int | None = None  # for each sequence
    blocks: Sequence[int] = ()  # hashes, each of the whole prefix up to its block
    usage_options: bytes = b""  # for a stream that doesn't ask for its usage, stream_options that do
    model: str | None = None
    is_model_guessed: bool = False  # from a body that wasn't parsed
    conversation: Conversation | None = None


LOOK_UP = Demand(sequences=0)


def read_demand(body: bytes, tenant: str, *, is_pooling: bool = False) -> Demand:
    """Pooling, such as embedding and reranking, reads its prompts and generates nothing."""
    by_size = Demand(prompt_tokens=len(body) // BYTES_PER_TOKEN)
    if body.count(b"{") + body.count(b"[") > _MOST_CONTAINERS or body.count(b",") > _MOST_VALUES:
        return _with_guessed_model(by_size, body)
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), cache_strings=False)
    except ValueError:
        return _with_guessed_model(by_size, body)
    model, usage_options = None, b""
    try:
        model = named if isinstance(named := fields.get("model"), str) else None
        usage_options = _usage_options(fields)
        given = _pooled_prompts(fields) if is_pooling else _prompts(fields)
        prompts = [each.encode() if isinstance(each, str) else array("I", each).tobytes() for each in given]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        return replace(by_size, model=model, usage_options=usage_options)  # a server may still take it
    asked = 1 if is_pooling else next(filter(None, (_count(fields.get(name)) for name in _LIMITS)), None)
    longest = _count(fields.get("truncate_prompt_tokens")) or len(body)
    return Demand(
        sequences=min(len(prompts) * (_count(fields.get("n")) or 1), _MOST_SEQUENCES),
        prompt_tokens=sum(min(len(each) // BYTES_PER_TOKEN, longest) for each in prompts),
        is_text=isinstance(given[0], str),
        max_tokens=asked or (None if _is_conversation(fields) else _COMPLETION_TOKENS),
        blocks=_hash_blocks(prompts[0], hash((tenant, str(fields.get("cache_salt") or "")))),
        usage_options=usage_options,
        model=model,
        conversation=None if is_pooling else _conversation(fields, tenant),
    )


def naming_model(body: bytes, model: str | None) -> bytes:
    return _with_field(body, b"model", json.dumps(model).encode())


def asking_for_usage(body: bytes, demand: Demand) -> bytes:
    return _with_field(body, b"stream_options", demand.usage_options)


def _with_field(body: bytes, name: bytes, value: bytes) -> bytes:
    """Of two fields with one name, the last counts."""
    if not (whole := body.rstrip()).endswith(b"}"):  # closing it would let a body that was cut short pass
        raise RefusalError(400, "the body must be a whole JSON object, in UTF-8")
    fields = whole.removesuffix(b"}").rstrip()
    return b'%b%b"%b":%b}' % (fields, b"" if fields.endswith(b"{") else b",", name, value)


def _with_guessed_model(demand: Demand, body: bytes) -> Demand:
    """Only where the body has no second guess, at any depth."""
    names = (match[1] for match in _MODEL.finditer(body))
    first = next(names, None)
    if first is None or any(name != first for name in islice(names, _MOST_SEQUENCES)):
        return demand
    try:
        return replace(demand, model=json.loads(first), is_model_guessed=True)
    except ValueError:
        return demand


def _conversation(fields: Any, tenant: str) -> Conversation | None:
    turns = fields.get("messages") or fields.get("input")
    if not (turns := [turns] if isinstance(turns, str) else turns) or not isinstance(turns, list):
        return None
    roles = [turn.get("role") if isinstance(turn, dict) else None for turn in turns]
    # Instructions are left out: they may hold the time, or change from turn to turn.
    first = roles.index("user") if "user" in roles else 0
    is_answered = any(role not in ("user", "system", "developer") for role in roles[first + 1 :])

    def digest(count: int) -> int:
        text = f"{tenant}\n{_text(map(_ends_of, _pieces(turns[first : first + count])))}".encode()
        return int.from_bytes(blake2b(text, digest_size=8).digest())

    return Conversation(digest(1), digest(2) if is_answered else None)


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
        tools = to_json(fields["tools"]).decode() if fields.get("tools") else None  # templates put them first
        return [_text([tools, *(fields.get(name) for name in _CONVERSATION)])]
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
    return "\n".join([*_pieces(content), ""])


def _pieces(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict):
        yield from _pieces([content[name] for name in _TEXT_OF_A_PART if name in content])
    else:
        for each in () if content is None else content:
            yield from _pieces(each)


def _ends_of(text: str) -> str:
    """Enough to tell one long document from another."""
    return text if len(text) <= 2 * _END_CHARACTERS else text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**31 else None


def _hash_blocks(prompt: bytes, chained: int) -> Sequence[int]:
    size, hashes = BLOCK_TOKENS * BYTES_PER_TOKEN, array("q")
    for end in range(size, min(len(prompt), size * _MOST_BLOCKS) + 1, size):
        chained = hash((chained, prompt[end - size : end]))
        hashes.append(chained)
    return hashes
