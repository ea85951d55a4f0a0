"""Writes deltas as OpenAI's `choices`, for completions and for chat. Long lists are iterators."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol

from setpoint_engine.model.detokenizer import Detokenizer
from setpoint_engine.model.sampling import Token
from setpoint_engine.model.tokenizer import Tokenizer
from setpoint_engine.server.generation import Delta
from setpoint_engine.server.job import Job
from setpoint_engine.server.protocol import ChatBody, CompletionBody

Json = dict[str, Any]


class ChoiceWriter(Protocol):
    id_prefix: str
    kind: str

    def write(self, index: int, deltas: Iterable[Delta], text: str, last: Delta) -> Json:
        """The next part of a choice: one delta when streaming, all of them otherwise."""

    def rewind(self) -> None:
        """So that the whole answer can be written again."""

    def echoed_tokens(self, index: int) -> int:
        """How many the next part of that choice has beside its deltas."""


class CompletionWriter:
    id_prefix, kind = "cmpl", "text_completion"

    def __init__(self, body: CompletionBody, job: Job, tokenizer: Tokenizer) -> None:
        self._body = body
        self._job = job
        self._tokenizer = tokenizer
        self._written: dict[int, int] = {}  # characters so far, by choice

    def write(self, index: int, deltas: Iterable[Delta], text: str, last: Delta) -> Json:
        if not self._job.counts_output:
            deltas, text, last = [], "", Delta(last.request_id, ending="length")
        echo = self._prompt_text(index) if self.echoed_tokens(index) else None
        offset = self._written.get(index, 0)
        self._written[index] = offset + len(echo or "") + len(text)
        logprobs = None if self._body.logprobs is None else self._logprobs(index, echo, deltas, offset)
        choice = {"index": index, "text": (echo or "") + text, "logprobs": logprobs}
        return choice | _closing(deltas, last, self._body.return_token_ids)

    def rewind(self) -> None:
        self._written.clear()

    def echoed_tokens(self, index: int) -> int:
        is_due = self._body.echo and index not in self._written
        return self._job.generations[index].request.prompt_length if is_due else 0

    def _prompt_text(self, index: int) -> str:
        if isinstance(prompt := self._body.prompt[index // self._body.n], str):
            return prompt
        return self._tokenizer.decode(self._job.generations[index].sampler.prompt, skip_special_tokens=False)

    def _logprobs(self, index: int, echo: str | None, deltas: Iterable[Delta], offset: int) -> Json:
        sampler = self._job.generations[index].sampler

        def tokens() -> Iterator[Token]:
            return chain(() if echo is None else sampler.prompt_scores, _tokens_of(deltas))

        def offsets(offset: int) -> Iterator[int]:
            echoed = () if echo is None else self._pieces_of(sampler.prompt, echo)
            for piece in chain(echoed, (delta.text for delta in deltas)):
                yield offset
                offset += len(piece)

        return {
            "tokens": (self._name(token.id) for token in tokens()),
            "token_logprobs": (token.logprob for token in tokens()),
            "top_logprobs": map(self._ranked, tokens()),
            "text_offset": offsets(offset),
        }

    def _pieces_of(self, prompt: Sequence[int], text: str) -> Iterator[str]:
        detokenizer, offset = Detokenizer(self._tokenizer, skip_special=False), 0
        for token in prompt:
            piece = detokenizer.push(token)
            # A token that the tokenizer added, such as BOS, takes no room in the text.
            piece = piece if text.startswith(piece, offset) else ""
            offset += len(piece)
            yield piece

    def _ranked(self, token: Token) -> Json | None:
        ranked = [*token.alternatives, (token.id, token.logprob)]
        return None if token.logprob is None else {self._name(other): value for other, value in ranked}

    def _name(self, token: int) -> str:
        return _spelled(self._tokenizer.token_bytes(token))


class ChatWriter:
    id_prefix = "chatcmpl"

    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self.kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._body = body
        self._tokenizer = tokenizer
        self._begun: set[int] = set()

    def write(self, index: int, deltas: Iterable[Delta], text: str, last: Delta) -> Json:
        message = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        message["content"] = text
        logprobs = {"content": map(self._scored, _tokens_of(deltas))} if self._body.logprobs else None
        choice = {"index": index, "delta" if self._body.stream else "message": message, "logprobs": logprobs}
        return choice | _closing(deltas, last, self._body.return_token_ids)

    def rewind(self) -> None:
        self._begun.clear()

    def echoed_tokens(self, index: int) -> int:
        return 0

    def _scored(self, token: Token) -> Json:
        alternatives = [self._entry(*alternative) for alternative in token.alternatives]
        return self._entry(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _entry(self, token: int, logprob: float | None) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {"token": _spelled(raw), "logprob": logprob, "bytes": list(raw)}


def _tokens_of(deltas: Iterable[Delta]) -> Iterator[Token]:
    return (delta.token for delta in deltas if delta.token)


def _closing(deltas: Iterable[Delta], last: Delta, with_token_ids: bool) -> Json:
    closing: Json = {"finish_reason": last.ending, "stop_reason": last.detail}
    if with_token_ids:
        closing["token_ids"] = (token.id for token in _tokens_of(deltas))
    return closing


def _spelled(raw: bytes) -> str:
    """Part of a character is spelled out, as OpenAI does, so that two such tokens never share a name."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
