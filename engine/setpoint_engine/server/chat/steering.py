"""Puts the right grammar on a sampler as its answer moves from thinking to text to calls.

Free text and thinking have none, so they cost what they would without tools.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from setpoint_engine.model.grammar.effort import Effort
from setpoint_engine.model.grammar.matching import AnyOf, CompiledGrammar, Grammar
from setpoint_engine.model.loading.model import LoadedModel
from setpoint_engine.model.sampling.row import Sampler
from setpoint_engine.server.bodies.chat import ChatBody
from setpoint_engine.server.chat.dialect import Dialect
from setpoint_engine.server.chat.reader import Expected, Phase, Reader


@dataclass(frozen=True)
class Grammars:
    answer: Grammar | None = None
    calls: Grammar | None = None
    effort: Effort | None = None

    def for_one_request(self) -> "Grammars":
        if not (self.answer or self.calls):
            return self
        effort = Effort()
        answer, calls = (each and each.charged_to(effort) for each in (self.answer, self.calls))
        return Grammars(answer, calls, effort)


def without_calls(model: LoadedModel, dialect: Dialect) -> Grammar:
    """For a model that is shown tools and may not call them, which would otherwise write a call as text.

    A marker that has no token of its own can only be kept from the start of the answer.
    """
    markers, tokens = dialect.call_format().markers, dialect.tag_tokens
    spellings = (space + each for each in markers if each not in tokens for space in ("", " "))
    starts = [model.tokenizer.encode(each, add_special_tokens=False)[0] for each in spellings]
    return model.grammars.avoiding([tokens[each] for each in markers if each in tokens], at_first=starts)


def expectation(model: LoadedModel, dialect: Dialect, body: ChatBody, prompt: str) -> Expected | None:
    """None if all of an answer is its text."""
    functions = [each.name for each in body.callable_functions()]
    if not functions and not dialect.thinking:
        return None
    hidden = (tag for tag, token in dialect.tag_tokens.items() if model.tokenizer.is_hidden(token))
    return Expected(
        dialect,
        _first_phase(dialect, body, prompt),
        functions,
        must_call=body.tool_choice.mode == "required",
        may_call_again=body.parallel_tool_calls,
        is_structured=bool(body.structures()),
        hidden_tags=frozenset(hidden if body.skip_special_tokens else ()),
    )


def _first_phase(dialect: Dialect, body: ChatBody, prompt: str) -> Phase:
    """Some templates open the thinking themselves, and some close it to turn it off."""
    if not dialect.thinking:
        return Phase.LEAD
    opening, closing = dialect.thinking
    if body.continue_final_message and (begun := (body.messages[-1].content or "").strip()):
        return Phase.THINKING if begun.startswith(opening) and closing not in begun else Phase.LEAD
    if (end := prompt.rstrip()).endswith(opening):
        return Phase.THINKING
    return Phase.LEAD if end.endswith(closing) else Phase.MAY_THINK


def steered_reader(model: LoadedModel, expected: Expected, grammars: Grammars, sampler: Sampler) -> Reader:
    steering = GrammarSteering(model, expected, grammars, sampler)
    steering.begin()
    return Reader(expected, steering)


class GrammarSteering:
    def __init__(self, model: LoadedModel, expected: Expected, grammars: Grammars, sampler: Sampler) -> None:
        self._model = model
        self._expected = expected
        self._sampler = sampler
        self._calls = grammars.calls
        # What binds an answer from its first token. With tools beside a structure, it may be either.
        either = (
            [grammars.calls] if expected.must_call else [grammars.answer, grammars.answer and grammars.calls]
        )
        self._beginnings = [each for each in either if each]

    def begin(self) -> None:
        if self._expected.phase is Phase.THINKING:
            self.think()
        elif self._beginnings:
            options = [each.copy() for each in self._beginnings]
            if self._expected.phase is Phase.MAY_THINK and (thinking := self._expected.dialect.thinking):
                opening = self._model.tokenizer.encode(thinking.opening, add_special_tokens=False)
                options.append(self._model.grammars.exactly(opening))
            self._sampler.grammar = AnyOf(options)

    def think(self) -> None:
        """A model that owes a structure or a call may not end before it."""
        unending = self._model.grammars.avoiding(self._model.eos_token_ids) if self._beginnings else None
        self._sampler.grammar = unending

    def answer(self, written: str) -> bool:
        if not self._beginnings:
            return True
        begun = [each for start in self._beginnings if (each := self._after(start, written))]
        self._sampler.grammar = AnyOf(begun or [each.copy() for each in self._beginnings])
        return bool(begun)

    def call(self, written: str) -> bool:
        if grammar := self._calls and self._after(self._calls, written):
            self._sampler.grammar = grammar
        return bool(grammar)

    def call_in_thought(self, written: str) -> None:
        """One that owes an answer may end once this call is whole."""
        if self._beginnings and self._calls and (call := self._after(self._calls, written)):
            self._sampler.grammar = AnyOf([self._model.grammars.avoiding(self._model.eos_token_ids), call])

    def is_whole_call(self, written: str) -> bool:
        call = self._calls and self._after(self._calls, written)
        return call is not None and not call.accept(min(self._model.eos_token_ids))

    def let_go(self) -> bool:
        """An answer that owes a call or a structure is held to its end."""
        grammar = self._sampler.grammar
        if self._beginnings or not (isinstance(grammar, CompiledGrammar) and grammar.is_complete):
            return False
        self._sampler.grammar = None
        return True

    def end(self) -> None:
        self._sampler.grammar = self._model.grammars.exactly([min(self._model.eos_token_ids)])

    def _after(self, start: Grammar, written: str) -> Grammar | None:
        grammar = start.copy()
        return None if any(map(grammar.accept, self._tokens_of(written))) else grammar

    def _tokens_of(self, written: str) -> Iterator[int]:
        token_of = {sign: token for token, sign in self._expected.dialect.signs.items()}
        for tag, letters in groupby(written, token_of.get):
            text = "".join(letters)
            yield from self._model.grammars.spell(text) if tag is None else [tag] * len(text)
