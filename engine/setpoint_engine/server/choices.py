"""Writes deltas as OpenAI's `choices`, for completions and for chat."""

from collections.abc import Sequence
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
    counts_output: bool

    def write(self, index: int, deltas: Sequence[Delta]) -> Json:
        """The next part of a choice: one delta when streaming, all of them otherwise."""


class CompletionWriter:
    id_prefix, kind = "cmpl", "text_completion"

    def __init__(self, body: CompletionBody, job: Job, tokenizer: Tokenizer) -> None:
        self.counts_output = body.asked_tokens != 0
        self._body = body
        self._job = job
        self._tokenizer = tokenizer
        self._written: dict[int, int] = {}  # characters so far, by choice

    def write(self, index: int, deltas: Sequence[Delta]) -> Json:
        if not self.counts_output:
            deltas = [Delta(deltas[0].request_id, ending="length")]
        pieces = [(delta.text, delta.token) for delta in deltas]
        text = "".join(delta.text for delta in deltas)
        offset = self._written.get(index, 0)
        if self._body.echo and index not in self._written:
            prompt_text, prompt_pieces = self._echo(index)
            text, pieces = prompt_text + text, prompt_pieces + pieces
        self._written[index] = offset + len(text)
        logprobs = None if self._body.logprobs is None else self._logprobs(pieces, offset)
        return {"index": index, "text": text, "logprobs": logprobs} | _closing(
            deltas, self._body.return_token_ids
        )

    def _echo(self, index: int) -> tuple[str, list[tuple[str, Token | None]]]:
        prompt = self._body.prompt[index // self._body.n]
        is_text = isinstance(prompt, str)
        text = prompt if is_text else self._tokenizer.decode(prompt, skip_special_tokens=False)
        detokenizer = Detokenizer(self._tokenizer, skip_special=False)
        pieces: list[tuple[str, Token | None]] = []
        offset = 0
        for token in self._job.generations[index].sampler.prompt_scores:
            piece = detokenizer.push(token.id)
            # A token that the tokenizer added, such as BOS, takes no room in the text.
            piece = piece if text.startswith(piece, offset) else ""
            offset += len(piece)
            pieces.append((piece, token))
        return text, pieces

    def _logprobs(self, pieces: Sequence[tuple[str, Token | None]], offset: int) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for text, token in pieces:
            if token:
                columns["tokens"].append(self._name(token.id))
                columns["token_logprobs"].append(token.logprob)
                ranked = [*token.alternatives, (token.id, token.logprob)]
                top = None if token.logprob is None else {self._name(other): value for other, value in ranked}
                columns["top_logprobs"].append(top)
                columns["text_offset"].append(offset)
            offset += len(text)
        return columns

    def _name(self, token: int) -> str:
        return _spelled(self._tokenizer.token_bytes(token))


class ChatWriter:
    id_prefix, counts_output = "chatcmpl", True

    def __init__(self, body: ChatBody, tokenizer: Tokenizer) -> None:
        self.kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._body = body
        self._tokenizer = tokenizer
        self._begun: set[int] = set()

    def write(self, index: int, deltas: Sequence[Delta]) -> Json:
        message = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        message["content"] = "".join(delta.text for delta in deltas)
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": [self._scored(delta.token) for delta in deltas if delta.token]}
        choice = {"index": index, "delta" if self._body.stream else "message": message, "logprobs": logprobs}
        return choice | _closing(deltas, self._body.return_token_ids)

    def _scored(self, token: Token) -> Json:
        alternatives = [self._entry(*alternative) for alternative in token.alternatives]
        return self._entry(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _entry(self, token: int, logprob: float | None) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {"token": _spelled(raw), "logprob": logprob, "bytes": list(raw)}


def _closing(deltas: Sequence[Delta], with_token_ids: bool) -> Json:
    closing: Json = {"finish_reason": deltas[-1].ending, "stop_reason": deltas[-1].detail}
    if with_token_ids:
        closing["token_ids"] = [delta.token.id for delta in deltas if delta.token]
    return closing


def _spelled(raw: bytes) -> str:
    """Part of a character is spelled out, as OpenAI does, so that two such tokens never share a name."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
