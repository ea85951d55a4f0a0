"""What a request will ask of an engine, as far as its body shows. The engine is the one to validate it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

# A prefix is matched in blocks of about this many tokens.
BLOCK_TOKENS = 32
_BYTES_PER_TOKEN = 4
_MOST_BLOCKS = 4096
_MOST_SEQUENCES = 1024
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


@dataclass(frozen=True, slots=True)
class Demand:
    sequences: int = 1
    prompt_tokens: int = 0  # exact for token ids, a guess for text
    is_text: bool = False
    max_tokens: int | None = None  # for each sequence
    blocks: Sequence[int] = ()  # hashes, each of the whole prefix up to its block


LOOK_UP = Demand(sequences=0)


def read_demand(body: bytes, tenant: str) -> Demand:
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), cache_strings=False)
        given = _prompts(fields)
        prompts = [each.encode() if isinstance(each, str) else array("I", each).tobytes() for each in given]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        return Demand()
    asked = _count(fields.get("max_completion_tokens")) or _count(fields.get("max_tokens"))
    return Demand(
        sequences=min(len(prompts) * (_count(fields.get("n")) or 1), _MOST_SEQUENCES),
        prompt_tokens=sum(map(len, prompts)) // _BYTES_PER_TOKEN,
        is_text=isinstance(given[0], str),
        max_tokens=asked or (None if fields.get("messages") else _COMPLETION_TOKENS),
        blocks=_hash_blocks(prompts[0], hash((tenant, str(fields.get("cache_salt") or "")))),
    )


def _prompts(fields: Any) -> list[Any]:
    if fields.get("messages"):
        return ["".join(f"{each['role']}\n{_text(each.get('content'))}\n" for each in fields["messages"])]
    prompt = fields["prompt"]
    is_many = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    return list(prompt[:_MOST_SEQUENCES]) if is_many else [prompt]


def _text(content: Any) -> str:
    return "\n".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**31 else None


def _hash_blocks(prompt: bytes, chained: int) -> Sequence[int]:
    size, hashes = BLOCK_TOKENS * _BYTES_PER_TOKEN, array("q")
    for end in range(size, min(len(prompt), size * _MOST_BLOCKS) + 1, size):
        chained = hash((chained, prompt[end - size : end]))
        hashes.append(chained)
    return hashes
