"""Writes deltas as OpenAI's `choices`, for completions and for chat. Long lists are iterators."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from pydantic_core import to_json

from setpoint_engine.model.sampling.row import Token
from setpoint_engine.model.text.detokenizer import Detokenizer
from setpoint_engine.model.text.tokenizer import Tokenizer
from setpoint_engine.server.answers.json_pieces import Lazy, pieces
from setpoint_engine.server.bodies.chat import ChatBody
from setpoint_engine.server.bodies.generation import CompletionBody, GenerationBody
from setpoint_engine.server.chat.dialect import Dialect
from setpoint_engine.server.chat.history import new_call_id
from setpoint_engine.server.chat.reader import CallPiece
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.generation import Delta
from setpoint_engine.server.jobs.job import Job
from setpoint_engine.server.jobs.transcript import Transcript

Json = dict[str, Any]
_MARK = "\0"


class ChoicesWriter(ABC):
    def __init__(self, body: GenerationBody, job: Job, model: str, id_prefix: str, kind: str) -> None:
        self._options = body.stream_options
        self._job = job
        self._output_tokens = 0
        # Then two events of a choice that have only text differ in nothing else, so the rest is kept.
        self._is_plain = job.counts_output and not (
            job.params.logprobs is not None or body.return_token_ids or self._options.continuous_usage_stats
        )
        self._frames: dict[int, list[bytes]] = {}  # by choice, what stands before the text and after it
        self._envelope: Json = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, transcripts: dict[int, Transcript]) -> Iterator[bytes]:
        self._output_tokens = sum(map(len, transcripts.values()))
        self._rewind()
        choices = (self._choice(index, each, each.joined()) for index, each in sorted(transcripts.items()))
        return pieces(self._envelope | {"choices": Lazy(choices), "usage": self._usage()})

    def events(self, index: int, delta: Delta, *, in_pieces: bool) -> Iterable[bytes]:
        self._output_tokens += 1
        if not self._is_plain or delta.ending or delta.reasoning or delta.calls or not delta.text:
            return self._event_for(index, delta, in_pieces=in_pieces)
        if index not in self._frames:  # the first has more in it
            self._frames[index] = []
            return self._event_for(index, delta, in_pieces=in_pieces)
        if not (frame := self._frames[index]):
            event = b"".join(self._event_for(index, replace(delta, text=_MARK), in_pieces=False))
            frame += event.rsplit(to_json(_MARK), 1)
        return (to_json(delta.text).join(frame),)

    def _event_for(self, index: int, delta: Delta, *, in_pieces: bool) -> Iterable[bytes]:
        choices = [self._choice(index, [delta], delta)]
        chunk = self._envelope | {"choices": Lazy(iter(choices)) if in_pieces else choices}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chain([b"data: "], pieces(chunk) if in_pieces else [to_json(chunk)], [b"\n\n"])

    def last_events(self, error: ApiError | None) -> tuple[bytes, bytes]:
        if error:  # no [DONE] follows, so that no client takes this for a whole answer
            return b"", _event(to_json(error.body()))
        usage = _event(to_json(self._envelope | {"choices": [], "usage": self._usage()}))
        return usage * self._options.include_usage, _event(b"[DONE]")

    def echoed_tokens(self, index: int) -> int:
        return 0

    @abstractmethod
    def _choice(self, index: int, deltas: Iterable[Delta], joined: Delta) -> Json:
        """The next part of a choice: one delta when streaming, all of them otherwise."""

    @abstractmethod
    def _rewind(self) -> None:
        """So that the whole answer can be written again."""

    def _usage(self) -> Json:
        prompt_tokens, cached_tokens = self._job.prompt_tokens, self._job.cached_tokens
        output_tokens = self._output_tokens * self._job.counts_output
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class CompletionWriter(ChoicesWriter):
    def __init__(self, body: CompletionBody, job: Job, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, job, model, "cmpl", "text_completion")
        self._body = body
        self._tokenizer = tokenizer
        self._written: dict[int, int] = {}  # characters so far, by choice

    def echoed_tokens(self, index: int) -> int:
        is_due = self._body.echo and index not in self._written
        return self._job.generations[index].request.prompt_length if is_due else 0

    def _choice(self, index: int, deltas: Iterable[Delta], joined: Delta) -> Json:
        if not self._job.counts_output:
            deltas, joined = [], Delta(joined.request_id, ending="length")
        echo = self._prompt_text(index) if self.echoed_tokens(index) else None
        offset = self._written.get(index, 0)
        self._written[index] = offset + len(echo or "") + len(joined.text)
        logprobs = None if self._body.logprobs is None else self._logprobs(index, echo, deltas, offset)
        choice = {"index": index, "text": (echo or "") + joined.text, "logprobs": logprobs}
        return choice | _closing(deltas, joined, self._body.return_token_ids)

    def _rewind(self) -> None:
        self._written.clear()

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


class ChatWriter(ChoicesWriter):
    def __init__(self, body: ChatBody, job: Job, model: str, tokenizer: Tokenizer, dialect: Dialect) -> None:
        super().__init__(
            body, job, model, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        )
        self._body = body
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._is_only_text = job.generations[0].reader is None
        self._fields: dict[int, set[str]] = {}  # that each choice has had so far

    def _choice(self, index: int, deltas: Iterable[Delta], joined: Delta) -> Json:
        message = self._message(index, joined)
        logprobs = {"content": map(self._scored, _tokens_of(deltas))} if self._body.logprobs else None
        choice: Json = {
            "index": index,
            "delta" if self._body.stream else "message": message,
            "logprobs": logprobs,
        }
        choice |= _closing(deltas, joined, self._body.return_token_ids)
        if joined.ending == "stop" and "tool_calls" in self._fields[index]:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _message(self, index: int, delta: Delta) -> Json:
        message: Json = {} if index in self._fields else {"role": "assistant"}
        if delta.reasoning and self._body.include_reasoning:  # by vLLM's name, and by its older one
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.text or self._is_only_text:
            message["content"] = delta.text
        if delta.calls:
            message["tool_calls"] = map(self._call, delta.calls)
        (fields := self._fields.setdefault(index, set())).update(message)
        if delta.ending and fields == {"role"}:
            message["content"] = ""
        return message if self._body.stream else {"role": "assistant", "content": None} | message

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"index": piece.number} if self._body.stream else {}
        if not piece.name:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": new_call_id(self._dialect), "type": "function", "function": function}

    def _rewind(self) -> None:
        self._fields.clear()

    def _usage(self) -> Json:
        if not self._dialect.thinking:
            return super()._usage()
        thought = min(self._job.reasoning_tokens, self._output_tokens)  # the steps may be ahead of a stream
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": thought}}

    def _scored(self, token: Token) -> Json:
        alternatives = [self._entry(*alternative) for alternative in token.alternatives]
        return self._entry(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _entry(self, token: int, logprob: float | None) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {"token": _spelled(raw), "logprob": logprob, "bytes": list(raw)}


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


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
