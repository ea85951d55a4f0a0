"""Writes a conversation as the model's prompt, with its calls and their results."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from setpoint_engine.core.errors import RequestError
from setpoint_engine.model.text.chat_template import ChatTemplate
from setpoint_engine.model.text.tokenizer import TOKEN_BREAK
from setpoint_engine.server.bodies.chat import Conversation, Message
from setpoint_engine.server.bodies.parsing import check_parts
from setpoint_engine.server.bodies.tools import CalledFunction
from setpoint_engine.server.chat.dialect import Dialect
from setpoint_engine.server.sharing.workers import Work

Turn = dict[str, Any]


def render(template: ChatTemplate, dialect: Dialect, conversation: Conversation) -> Work[str]:
    messages = conversation.messages
    if not messages:
        raise RequestError("messages must have at least one message", "messages")
    if conversation.tools or (any(each.tool_calls for each in messages) and not dialect.writes_calls):
        dialect.call_format()
    arguments = "".join(call.function.arguments for each in messages for call in each.tool_calls)
    check_parts(arguments.encode(), "the arguments of all calls")

    # Beside tools, what a user or a tool wrote could otherwise pass for a call, or for the end of a turn.
    tags = dialect.control_tags if conversation.tools else ()
    turns = []
    for message in _with_results_in_order(messages):
        turns.append(_turn_of(message, dialect, tags))
        yield
    if dialect.writes_calls and not dialect.writes_parallel_calls:
        turns = list(_one_call_each(turns))
    write = template.render_open if conversation.continue_final_message else template.render
    return write(turns, conversation.template_variables())


def new_call_id(dialect: Dialect) -> str:
    length = dialect.calls and dialect.calls.id_length
    return secrets.token_hex(length)[:length] if length else f"call_{secrets.token_hex(12)}"


def _with_results_in_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Many templates print no ids, so results must follow their turn in the order of its calls."""
    turns: list[tuple[Message, list[list[Message]]]] = []  # each with the results of each of its calls
    awaited: dict[str, list[list[Message]]] = {}
    for message in messages:
        if message.role == "tool" and (places := awaited.get(message.tool_call_id or "")):
            next((each for each in places if not each), places[-1]).append(message)
            continue
        results: list[list[Message]] = [[] for _ in message.tool_calls]
        turns.append((message, results))
        if message.role != "tool":  # a result that comes after another turn stays where it is
            awaited = {call.id: [] for call in message.tool_calls}
        for call, place in zip(message.tool_calls, results, strict=True):
            awaited[call.id].append(place)
    for message, results in turns:
        answered_first = sorted(zip(message.tool_calls, results, strict=True), key=lambda each: not each[1])
        calls = [call for call, _ in answered_first]
        yield message.model_copy(update={"tool_calls": calls}) if calls else message
        yield from (result for _, each in answered_first for result in each)


def _turn_of(message: Message, dialect: Dialect, tags: Sequence[str]) -> Turn:
    turn = message.for_template()
    if message.role in ("user", "tool"):
        turn["content"] = _as_text(turn["content"], tags)
    if message.tool_call_id:
        turn["tool_call_id"] = _fitted(message.tool_call_id, dialect)
    if not message.tool_calls:
        return turn
    functions = [
        {"name": _as_text(each.name, tags), "arguments": _parsed(each, tags)}
        for each in (call.function for call in message.tool_calls)
    ]
    if dialect.writes_calls:
        turn["tool_calls"] = [
            {"id": _fitted(call.id, dialect), "type": "function", "function": function}
            for call, function in zip(message.tool_calls, functions, strict=True)
        ]
    else:  # the template would drop them, so they go in as the model wrote them
        written = ((each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions)
        turn["content"] += dialect.call_format().write(written)
    return turn


def _as_text(text: str, tags: Sequence[str]) -> str:
    for tag in tags:
        text = text.replace(tag, tag[0] + TOKEN_BREAK + tag[1:])
    return text


def _parsed(function: CalledFunction, tags: Sequence[str]) -> Any:
    try:
        arguments = from_json(function.arguments.strip() or "null")
    except ValueError:
        arguments = function.arguments
    if arguments in (None, [], ""):  # as clients write a call that had none
        return {}
    if not isinstance(arguments, dict):
        problem = f"a call to {function.name!r} whose arguments aren't a JSON object"
        raise RequestError(f"messages has {problem}; leave out a call that was cut off", "messages")
    # Written out afresh, so that no escape hides a tag.
    return from_json(_as_text(to_json(arguments).decode(), tags))


def _fitted(call_id: str, dialect: Dialect) -> str:
    """A history may hold ids that another model's server made."""
    length = dialect.calls and dialect.calls.id_length
    if not length or re.fullmatch(f"[A-Za-z0-9]{{{length}}}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:length]


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """For a template that takes no more, parallel calls become turns, each followed by its result."""
    position = 0
    while position < len(turns):
        turn, position = turns[position], position + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[object, list[Turn]] = {}
        while position < len(turns) and turns[position]["role"] == "tool":
            results.setdefault(turns[position].get("tool_call_id"), []).append(turns[position])
            position += 1
        for call in calls:
            yield turn | {"tool_calls": [call]}
            yield from results.pop(call["id"], ())
            turn = {"role": "assistant", "content": ""}
        yield from (result for unmatched in results.values() for result in unmatched)
