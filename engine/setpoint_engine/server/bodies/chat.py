"""The bodies that hold a conversation."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from setpoint_engine.server.bodies.base import Body, Items, ModelBody, UnsupportedFieldError
from setpoint_engine.server.bodies.generation import GenerationBody
from setpoint_engine.server.bodies.limits import MAX_LOGPROBS, MAX_MESSAGES
from setpoint_engine.server.bodies.tools import AskedChoice, Function, ToolCall, ToolChoice, Tools


def _joined(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(text for part in content if (text := _text_of(part)) is not None)
    if not isinstance(content, str):
        raise ValueError("must be a string or a list of text parts")
    return content


def _text_of(part: object) -> str | None:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
            return None
        case {"type": str(kind)} if kind != "text":
            raise UnsupportedFieldError(kind[:64], "is not supported; a part must be text")
    raise ValueError('must have parts such as {"type": "text", "text": "Hello"}')


Content = Annotated[str, BeforeValidator(_joined)]
Verbosity = Literal["low", "medium", "high"]


class Message(Body):
    """Clients send back what they were given, with whatever they or another server added to it."""

    _refused = frozenset({"function_call", "audio", "images", "prefix", "partial"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise ValueError("must have content")
        if self.role != "assistant" and self.tool_calls:
            raise UnsupportedFieldError("tool_calls", "is only for an assistant's turn")
        return self

    def for_template(self) -> dict[str, Any]:
        """All but its calls. Templates know the thinking by either name."""
        thinking = self.reasoning if isinstance(self.reasoning, str) else self.reasoning_content
        optional = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning": thinking,
            "reasoning_content": thinking,
        }
        return {key: value for key, value in optional.items() if isinstance(value, str)} | {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content or self.refusal or "",
        }


class Conversation(Body):
    _reasons = dict.fromkeys(("functions", "function_call"), "use tools and tool_choice")

    messages: Items[Message] = Field([], max_length=MAX_MESSAGES)
    tools: Tools = []
    tool_choice: AskedChoice = ToolChoice("auto")
    add_generation_prompt: bool | None = None  # by default, unless the last message is continued
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # by default not to messages, whose template writes them
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, max_length=64)
    verbosity: Verbosity | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise UnsupportedFieldError("continue_final_message", "is only for add_generation_prompt: false")
        self.tool_choice.check([tool.function for tool in self.tools])
        return self

    def callable_functions(self) -> list[Function]:
        return [tool.function for tool in self.tools if self.tool_choice.allows(tool.function.name)]

    def template_variables(self) -> dict[str, Any]:
        """A template that has no use for a variable ignores it."""
        effort = {
            "reasoning_effort": self.reasoning_effort,
            "enable_thinking": self.reasoning_effort != "none",
        }
        hints = (effort if self.reasoning_effort else {}) | (
            {"verbosity": self.verbosity} if self.verbosity else {}
        )
        variables: dict[str, Any] = hints | self.chat_template_kwargs
        opens_a_turn = self.add_generation_prompt is not False and not self.continue_final_message
        if self.tools:  # whatever the choice, so that the prompt's prefix stays cached
            variables["tools"] = [tool.for_template() for tool in self.tools]
        return variables | {"add_generation_prompt": opens_a_turn}


class ChatBody(GenerationBody, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def forget_input(self) -> int:
        self.messages, self.tools, self.chat_template_kwargs = [], [], {}
        return super().forget_input()


class TokenizeBody(ModelBody, Conversation):
    prompt: str | None = None
