"""From what a client sent to checked token ids."""

from functools import cache
from typing import Any

from setpoint_engine.core.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from setpoint_engine.model.loading import LoadedModel
from setpoint_engine.server.protocol import Conversation
from setpoint_engine.server.workers import Work

_PIECE_CHARACTERS = 8 << 10


def encode_prompt(model: LoadedModel, prompt: object, *, add_special_tokens: bool) -> Work[list[int]]:
    if isinstance(prompt, str):
        most = model.max_model_len
        tokens = yield from encode_text(model, prompt, "prompt", most, add_special_tokens=add_special_tokens)
    elif isinstance(prompt, list):
        tokens = prompt
    else:
        raise RequestError("each prompt must be a string or a list of token ids", "prompt")
    check_length(model, len(tokens), "prompt")
    if not tokens:
        raise RequestError("prompt must have at least one token", "prompt")
    return checked_ids(model, tokens, "prompt")


def encode_conversation(model: LoadedModel, conversation: Conversation, most: int) -> Work[list[int]]:
    if not conversation.messages:
        raise RequestError("messages must have at least one message", "messages")
    messages = [message.for_template() for message in conversation.messages]
    yield
    text = model.chat_template.render(messages, conversation.template_variables())
    yield
    special = bool(conversation.add_special_tokens)
    if not (tokens := (yield from encode_text(model, text, "messages", most, add_special_tokens=special))):
        raise RequestError("messages must come to at least one token", "messages")
    return checked_ids(model, tokens, "messages")


def encode_text(
    model: LoadedModel, text: str, param: str, most: int, *, add_special_tokens: bool
) -> Work[list[int]]:
    """Refuses text that is well past `most` tokens before encoding it whole, at 200 bytes a token."""
    tokenizer = model.tokenizer
    check_length(model, len(text) // tokenizer.longest_token, param)
    if len(text) > _PIECE_CHARACTERS and len(text.encode()) > most:
        fewest = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = tokenizer.encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False)
            fewest += max(0, len(piece) - tokenizer.longest_token)  # a cut can turn one token into many
            if fewest > most:
                check_length(model, fewest, param)
            yield
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)


def checked_ids(model: LoadedModel, ids: list[Any], param: str) -> list[int]:
    size = model.shape.vocab_size
    for token in ids:
        if type(token) is not int or not 0 <= token < size:
            raise RequestError(f"{param} must hold token ids from 0 to {size - 1}, not {token!r:.40}", param)
    return list(map(_shared_ids(size).__getitem__, ids))


def check_length(model: LoadedModel, fewest_tokens: int, param: str) -> None:
    if fewest_tokens > model.max_model_len:
        raise RequestError(
            f"this model's maximum context length is {model.max_model_len} tokens, "
            f"but {param} has at least {fewest_tokens}",
            param,
            CONTEXT_LENGTH_EXCEEDED,
        )


@cache
def _shared_ids(vocab_size: int) -> list[int]:
    """With one object for each id, a token in a list takes 8 bytes and not 40."""
    return list(range(vocab_size))
