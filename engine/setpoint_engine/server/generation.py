"""One answer being written: its tokens, its text, when it ends, and how long it all took."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from setpoint_engine.core.records import Ending, RequestRecord, salted_prefixes
from setpoint_engine.core.request import Request
from setpoint_engine.model.grammar.effort import Effort
from setpoint_engine.model.sampling.row import Sampler, Token
from setpoint_engine.model.text.detokenizer import Detokenizer, StopStrings
from setpoint_engine.server.chat.reader import CallPiece, Phase, Reader, Reading
from setpoint_engine.server.sharing.caller import Caller


@dataclass(slots=True)
class Delta:
    """What one token added to one answer."""

    request_id: int
    text: str = ""
    token: Token | None = None
    ending: Ending | None = None
    detail: str | int | None = None  # the stop string or token, or the error
    is_models_fault: bool = False
    reasoning: str = ""  # it comes before the text, and calls come after
    calls: Sequence[CallPiece] = ()


@dataclass(eq=False)
class Generation:
    """Once it is submitted, only the step loop changes it, until it has ended."""

    request: Request
    sampler: Sampler
    detokenizer: Detokenizer
    stop_strings: StopStrings
    reader: Reader | None = None  # where an answer may hold more than its text
    effort: Effort | None = None  # of its grammars, shared with the other choices of its request
    keeps_stop_token: bool = False
    eos_token_ids: frozenset[int] = frozenset()
    caller: Caller = field(default_factory=Caller)
    trace_id: str = ""
    arrival: float = 0.0
    revision: int = 0
    first_scheduled: float | None = None
    token_times: list[float] = field(default_factory=list)
    output_tokens: int = 0
    reasoning_tokens: int = 0

    def add(self, token: Token) -> Delta:
        self.output_tokens += 1
        request, params = self.request, self.sampler.params
        stopped = token.id in params.stop_token_ids
        last = stopped or self.output_tokens >= request.max_tokens
        if not (last or self.reader or self.stop_strings):
            return Delta(request.id, self.detokenizer.push(token.id), token)
        read = self._read(None if stopped and not self.keeps_stop_token else token.id, last, stopped)

        # Stop strings bear on the text alone, so that none cuts a thought or a call short.
        text = self.stop_strings.push(read.text, may_stop=self.output_tokens >= params.min_tokens)
        if matched := self.stop_strings.matched:
            return Delta(request.id, text, token, "stop", matched, reasoning=read.reasoning)
        if last or read.calls:
            text += self.stop_strings.flush()
        ending, detail = self._ending(token.id, stopped) if last else (None, None)
        return Delta(request.id, text, token, ending, detail, reasoning=read.reasoning, calls=read.calls)

    def _read(self, token: int | None, is_last: bool, has_stopped: bool) -> Reading:
        reader, detokenizer = self.reader, self.detokenizer
        if token is None:
            text = ""
        elif reader and (sign := reader.expected.dialect.signs.get(token)):
            text = detokenizer.flush() + sign
        else:
            text = detokenizer.push(token)
        if is_last:
            text += detokenizer.flush()
        if not reader:
            return Reading(text=text)
        was_thinking = reader.phase is Phase.THINKING
        reading = reader.read(text, is_last=is_last, has_stopped=has_stopped)
        self.reasoning_tokens += was_thinking or reader.phase is Phase.THINKING
        return reading

    def _ending(self, token: int, stopped: bool) -> tuple[Ending, int | None]:
        if not stopped or (self.reader and self.reader.is_within_a_call):
            return "length", None
        return "stop", None if token in self.eos_token_ids else token

    def release(self) -> None:
        """Once it has ended, since its job may go on for a thousand more choices."""
        self.request.tokens.clear()
        self.request.block_hashes.clear()
        del self.token_times[1:]
        self.reader = None
        self.sampler.release()

    def record(self, ending: Ending, now: float, revision: int) -> RequestRecord:
        times: Sequence[float] = self.token_times
        scope, computed = self.request.cache_scope, self.request.tokens[: self.request.most_computed]
        return RequestRecord(
            trace_id=self.trace_id,
            arrival=self.arrival,
            prompt_tokens=self.request.prompt_length,
            cached_tokens=self.request.cached_tokens or 0,
            output_tokens=len(times),
            first_token=times[0] - self.arrival if times else None,
            gaps_ms=tuple(round(1000 * (times[i] - times[i - 1])) for i in range(1, len(times))),
            latency=now - self.arrival,
            ending=ending,
            revision=revision if revision == self.revision else None,
            queued=None if self.first_scheduled is None else max(0.0, self.first_scheduled - self.arrival),
            preemptions=self.request.preemptions,
            prefixes=salted_prefixes(computed, scope) if scope else "",
        )
