"""From what a client sent to checked token ids."""

from typing import Any

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model.loading import LoadedModel
from setpoint_engine.server.protocol import Conversation


def encode_prompt(model: LoadedModel, prompt: object, *, add_special_tokens: bool) -> list[int]:
    if isinstance(prompt, str):
        tokens = encode_text(model, prompt, "prompt", add_special_tokens=add_special_tokens)
    elif isinstance(prompt, list):
        tokens = prompt
    else:
        raise RequestError("each prompt must be a string or a list of token ids", "prompt")
    check_length(model, len(tokens), "prompt")
    if not tokens:
        raise RequestError("prompt must have at least one token", "prompt")
    return checked_ids(model, tokens, "prompt")


def encode_conversation(model: LoadedModel, conversation: Conversation) -> list[int]:
    if not conversation.messages:
        raise RequestError("messages must have at least one message", "messages")
    variables = conversation.chat_template_kwargs | {
        "add_generation_prompt": conversation.add_generation_prompt
    }
    text = model.chat_template.render(
        [message.for_template() for message in conversation.messages], variables
    )
    if not (
        tokens := encode_text(
            model, text, "messages", add_special_tokens=bool(conversation.add_special_tokens)
        )
    ):
        raise RequestError("messages must come to at least one token", "messages")
    return checked_ids(model, tokens, "messages")


def encode_text(model: LoadedModel, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
    # Refuses text that can't fit before spending time on it.
    check_length(model, len(text) // model.tokenizer.longest_token, param)
    return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def checked_ids(model: LoadedModel, ids: list[Any], param: str) -> list[int]:
    size = model.shape.vocab_size
    for token in ids:
        if type(token) is not int or not 0 <= token < size:
            raise RequestError(f"{param} must hold token ids from 0 to {size - 1}, not {token!r:.40}", param)
    return ids


def check_length(model: LoadedModel, fewest_tokens: int, param: str) -> None:
    if fewest_tokens > model.max_model_len:
        raise RequestError(
            f"this model's maximum context length is {model.max_model_len} tokens, "
            f"but {param} has at least {fewest_tokens}",
            param,
        )
