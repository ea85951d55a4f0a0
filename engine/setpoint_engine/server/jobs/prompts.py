"""From what a client sent to checked token ids."""

from functools import cache
from typing import Any, NamedTuple

from setpoint_engine.core.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.model.text.tokenizer import Tokenizer
from setpoint_engine.server.bodies.chat import Conversation
from setpoint_engine.server.bodies.generation import GenerationBody
from setpoint_engine.server.sharing.workers import Work

_PIECE_CHARACTERS = 8 << 10


class Truncation(NamedTuple):
    kept: int
    side: str | None  # as in vLLM, None cuts on the left but spares a text's BOS

    @classmethod
    def asked_by(cls, body: GenerationBody, max_model_len: int) -> "Truncation | None":
        if (kept := body.truncate_prompt_tokens) is None:
            return None
        if not 0 != kept <= max_model_len:
            message = f"truncate_prompt_tokens must be -1, or from 1 to {max_model_len}"
            raise RequestError(message, "truncate_prompt_tokens")
        all_that_fits = max(1, max_model_len - (body.asked_tokens or 1))
        return cls(all_that_fits if kept < 0 else kept, body.truncation_side)

    def of_tokens(self, tokens: list[int], *, spares_bos: bool = False) -> list[int]:
        if self.side == "right" or len(tokens) <= self.kept:
            return tokens[: self.kept]
        return tokens[:spares_bos] + tokens[len(tokens) - self.kept + spares_bos :]

    def of_text(self, tokenizer: Tokenizer, text: str) -> Work[str]:
        """Enough of it to hold the tokens that are kept, so that the rest is never encoded."""
        length = fewest = 0
        while length < len(text) and fewest <= self.kept:
            start = length if self.side == "right" else len(text) - length - _PIECE_CHARACTERS
            fewest += _fewest_tokens(tokenizer, text[max(0, start) : start + _PIECE_CHARACTERS])
            length += _PIECE_CHARACTERS
            yield
        length += _PIECE_CHARACTERS  # so that the cut is far from what is kept
        return text[:length] if self.side == "right" else text[-length:]


def encode_prompt(
    model: LoadedModel, prompt: object, truncation: Truncation | None, *, add_special_tokens: bool
) -> Work[list[int]]:
    if isinstance(prompt, str):
        tokens = yield from encode_text(
            model, prompt, "prompt", model.max_model_len, truncation, add_special_tokens=add_special_tokens
        )
    elif isinstance(prompt, list):
        tokens = truncation.of_tokens(prompt) if truncation else prompt
    else:
        raise RequestError("each prompt must be a string or a list of token ids", "prompt")
    check_length(model, len(tokens), "prompt")
    if not tokens:
        raise RequestError("prompt must have at least one token", "prompt")
    return checked_ids(model, tokens, "prompt")


def encode_conversation(
    model: LoadedModel, conversation: Conversation, text: str, most: int, truncation: Truncation | None = None
) -> Work[list[int]]:
    """`text` is the conversation as its template wrote it."""
    special, has_breaks = bool(conversation.add_special_tokens), bool(conversation.tools)
    tokens = yield from encode_text(
        model, text, "messages", most, truncation, add_special_tokens=special, has_breaks=has_breaks
    )
    if not tokens:
        raise RequestError("messages must come to at least one token", "messages")
    return checked_ids(model, tokens, "messages")


def encode_text(
    model: LoadedModel,
    text: str,
    param: str,
    most: int,
    truncation: Truncation | None = None,
    *,
    add_special_tokens: bool,
    has_breaks: bool = False,
) -> Work[list[int]]:
    tokenizer = model.tokenizer
    encode = tokenizer.encode_with_breaks if has_breaks else tokenizer.encode
    if not truncation:
        yield from _refuse_if_far_too_long(model, text, param, most)
        return encode(text, add_special_tokens=add_special_tokens)
    tokens = encode((yield from truncation.of_text(tokenizer, text)), add_special_tokens=add_special_tokens)
    added = tokenizer.encode("", add_special_tokens=add_special_tokens and not truncation.side)
    return truncation.of_tokens(tokens, spares_bos=bool(added) and tokens[:1] == added[:1])


def _refuse_if_far_too_long(model: LoadedModel, text: str, param: str, most: int) -> Work[None]:
    """Before encoding it whole, at 200 bytes a token."""
    check_length(model, len(text) // model.tokenizer.longest_token, param, most)
    if len(text) > _PIECE_CHARACTERS and len(text.encode()) > most:
        fewest = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            fewest += _fewest_tokens(model.tokenizer, text[start : start + _PIECE_CHARACTERS])
            check_length(model, fewest, param, most)
            yield


def _fewest_tokens(tokenizer: Tokenizer, piece: str) -> int:
    """That a piece adds to the text it was cut from. A cut can turn one token into many."""
    return max(0, len(tokenizer.encode(piece, add_special_tokens=False)) - tokenizer.longest_token)


def checked_ids(model: LoadedModel, ids: list[Any], param: str) -> list[int]:
    size = model.shape.vocab_size
    for token in ids:
        if type(token) is not int or not 0 <= token < size:
            raise RequestError(f"{param} must hold token ids from 0 to {size - 1}, not {token!r:.40}", param)
    return list(map(_shared_ids(size).__getitem__, ids))


def check_length(model: LoadedModel, fewest_tokens: int, param: str, most: int = 0) -> None:
    """`most` is for /tokenize, which goes past a short context."""
    if fewest_tokens > max(most, model.max_model_len):
        limit = f"this model's maximum context length is {model.max_model_len} tokens"
        if most > model.max_model_len:
            limit = f"/tokenize counts up to {most} tokens"
        raise RequestError(
            f"{limit}, but {param} has at least {fewest_tokens}",
            param,
            CONTEXT_LENGTH_EXCEEDED,
        )


@cache
def _shared_ids(vocab_size: int) -> list[int]:
    """With one object for each id, a token in a list takes 8 bytes and not 40."""
    return list(range(vocab_size))
