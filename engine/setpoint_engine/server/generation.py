"""One answer being written: its tokens, its text, when it ends, and how long it all took."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from setpoint_engine.core.records import Ending, RequestRecord
from setpoint_engine.core.request import Request
from setpoint_engine.model.detokenizer import Detokenizer, StopStrings
from setpoint_engine.model.sampling import Sampler, Token
from setpoint_engine.server.caller import Caller


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to one answer."""

    request_id: int
    text: str = ""
    token: Token | None = None
    ending: Ending | None = None
    detail: str | int | None = None  # the stop string or token, or the error
    is_models_fault: bool = False


@dataclass(eq=False)
class Generation:
    """Once it is submitted, only the step loop changes it, until it has ended."""

    request: Request
    sampler: Sampler
    detokenizer: Detokenizer
    stop_strings: StopStrings
    keeps_stop_token: bool = False
    eos_token_ids: frozenset[int] = frozenset()
    caller: Caller = field(default_factory=Caller)
    trace_id: str = ""
    arrival: float = 0.0
    revision: int = 0
    first_scheduled: float | None = None
    token_times: list[float] = field(default_factory=list)
    output_tokens: int = 0

    def add(self, token: Token, now: float) -> Delta:
        self.output_tokens += 1
        self.token_times.append(now)
        request, params = self.request, self.sampler.params
        stopped = token.id in params.stop_token_ids
        last = stopped or request.output_length >= request.max_tokens

        text = "" if stopped and not self.keeps_stop_token else self.detokenizer.push(token.id)
        if last:
            text += self.detokenizer.flush()
        text = self.stop_strings.push(text, may_stop=request.output_length >= params.min_tokens)
        if self.stop_strings.matched:
            return Delta(request.id, text, token, "stop", self.stop_strings.matched)
        if not last:
            return Delta(request.id, text, token)
        text += self.stop_strings.flush()
        if not stopped:
            return Delta(request.id, text, token, "length")
        return Delta(request.id, text, token, "stop", None if token.id in self.eos_token_ids else token.id)

    def release(self) -> None:
        """Once it has ended, since its job may go on for a thousand more choices."""
        self.request.tokens.clear()
        self.request.block_hashes.clear()
        del self.token_times[1:]
        self.sampler.release()

    def record(self, ending: Ending, now: float, revision: int) -> RequestRecord:
        times: Sequence[float] = self.token_times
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
        )
