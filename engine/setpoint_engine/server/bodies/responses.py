"""The body of `/v1/responses`. It is another spelling of a chat, and becomes one."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from setpoint_engine.core.errors import RequestError
from setpoint_engine.server.bodies.base import Body, Items, UnsupportedFieldError
from setpoint_engine.server.bodies.chat import ChatBody, Content, Message, Verbosity
from setpoint_engine.server.bodies.generation import SamplingBody
from setpoint_engine.server.bodies.limits import MAX_MESSAGES
from setpoint_engine.server.bodies.structure import JsonSchema, ResponseFormat
from setpoint_engine.server.bodies.tools import AskedChoice, CalledFunction, ToolCall, ToolChoice, Tools

NO_STORED_STATE = "nothing is stored here, so send the whole conversation as input"
# What a chat's errors name, as it is spelled here.
_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


class FunctionCall(CalledFunction):
    call_id: str


class FunctionOutput(Body):
    _refused = frozenset()

    call_id: str
    output: Content


class Thought(Body):
    _refused = frozenset()

    text: str


class ReasoningItem(Body):
    _refused = frozenset()

    content: Items[Thought] = []
    summary: Items[Thought] = []


def _kind_of(item: object) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


def _of_a_known_kind(item: object) -> object:
    if (kind := _kind_of(item)) == "item_reference":
        raise UnsupportedFieldError(kind, f"is not supported; {NO_STORED_STATE}")
    if kind not in (kinds := ("message", "reasoning", "function_call", "function_call_output")):
        raise UnsupportedFieldError(kind[:64], f"is not supported; the items here are {', '.join(kinds)}")
    return item


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[FunctionOutput, Tag("function_call_output")],
    Discriminator(_kind_of),
    BeforeValidator(_of_a_known_kind),
]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(Body):
    format: TextFormat = TextFormat()
    verbosity: Verbosity | None = None


class Reasoning(Body):
    _refused = frozenset()

    effort: str | None = Field(None, max_length=64)


class ResponsesBody(SamplingBody):
    _reasons = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), NO_STORED_STATE),
        **dict.fromkeys(("background", "context_management"), NO_STORED_STATE),
        "top_logprobs": "log probabilities come from /v1/chat/completions",
        "truncation": "shorten the input to fit",
    }

    input: Items[Item] = Field(max_length=MAX_MESSAGES)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    tools: Tools = []
    tool_choice: AskedChoice = ToolChoice("auto")
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    include_reasoning: bool = True
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_a_users_turn(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tools", mode="before")
    @classmethod
    def _nested_as_in_a_chat(cls, tools: object) -> object:
        def nested(tool: Any) -> Any:
            if not isinstance(tool, dict):
                return tool
            function = {key: each for key, each in tool.items() if key != "type"}
            return {"type": tool.get("type"), "function": function}

        return list(map(nested, tools)) if isinstance(tools, list) else tools

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        # Thinking is returned in the clear, which serves the same end.
        if unknown := set(self.include) - {"reasoning.encrypted_content"}:
            raise UnsupportedFieldError("include", f"is not supported for {min(unknown)[:64]}")
        self.tool_choice.check([tool.function for tool in self.tools])
        return self

    def as_chat(self) -> ChatBody:
        shared = {name: value for name, value in self if name in ChatBody.model_fields}
        instructions = [Message(role="system", content=self.instructions)] if self.instructions else []
        return ChatBody.model_construct(
            **shared,
            messages=_turns([*instructions, *self.input]),
            max_tokens=self.max_output_tokens,
            response_format=ResponseFormat(type=self.text.format.type, json_schema=self.text.format),
            reasoning_effort=self.reasoning.effort,
            verbosity=self.text.verbosity,
        )

    def echo(self) -> dict[str, Any]:
        """What a response repeats of its request."""
        wanted = self.text.format
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort},
            "temperature": self.temperature,
            "top_p": self.top_p,
            "text": {
                "format": wanted.model_dump(
                    by_alias=True, include=None if wanted.type == "json_schema" else {"type"}
                )
            },
            "tool_choice": _spelled(self.tool_choice),
            "tools": [{"type": "function"} | tool.function.model_dump() for tool in self.tools],
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }

    def forget_input(self) -> None:
        self.input, self.tools, self.include, self.instructions, self.text = [], [], [], None, Text()
        self.metadata, self.chat_template_kwargs, self.structured_outputs = {}, {}, None


def in_its_words(error: RequestError) -> RequestError:
    """The error of the chat that a request became, naming the request's own field."""
    if not (param := error.param) or param not in _PARAMS:
        return error
    return RequestError(str(error).replace(param, _PARAMS[param], 1), _PARAMS[param], error.code)


def _spelled(choice: ToolChoice) -> object:
    if choice.names is None:
        return choice.mode
    tools = [{"type": "function", "name": name} for name in sorted(choice.names)]
    return tools[0] if choice.is_one_call else {"type": "allowed_tools", "mode": choice.mode, "tools": tools}


def _turns(items: Sequence[Message | ReasoningItem | FunctionCall | FunctionOutput]) -> list[Message]:
    """The thinking, text and calls of one answer are separate items here, and one turn to a template."""
    turns: list[Message] = []
    for item in items:
        last = turns[-1] if turns else None
        open_turn = last if last and last.role == "assistant" else None
        match item:
            case FunctionOutput():
                turns.append(Message(role="tool", content=item.output, tool_call_id=item.call_id))
            case ReasoningItem():
                thinking = "\n".join(each.text for each in item.content or item.summary)
                turns.append(Message(role="assistant", reasoning=thinking))
            case FunctionCall():
                if not open_turn:
                    turns.append(Message(role="assistant"))
                turns[-1].tool_calls.append(ToolCall(id=item.call_id, function=item))
            case Message(role="assistant", tool_calls=[]) if open_turn and open_turn.content is None:
                open_turn.content = item.content
            case Message(role="system" | "developer") if len(turns) == 1 and turns[0].role == "system":
                turns[0].content = f"{turns[0].content}\n\n{item.content}"  # many templates take only one
            case _:
                turns.append(item)
    return turns
