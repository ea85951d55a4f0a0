"""One HTTP request's work, from when the engine takes it until its last token has been read."""

import asyncio
from collections.abc import Callable, Sequence

from setpoint_engine.core.request import Stage
from setpoint_engine.core.wire import Progress, Usage
from setpoint_engine.server.bodies.limits import MAX_UNSENT_BYTES
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.generation import Delta, Generation
from setpoint_engine.server.jobs.transcript import Transcript, delta_bytes

# For estimates: a choice's objects, a prompt token in a choice's list and its hashes, and a token's text.
_CHOICE_BYTES, _PROMPT_TOKEN_BYTES, _TEXT_BYTES = 8 << 10, 12, 8
_READ_TEXT_BYTES = 32  # a token of a thought or a call


class Job:
    """The generations of one HTTP request, in the order of their choices."""

    def __init__(
        self, families: Sequence[Sequence[Generation]], *, length_gives_way: bool, counts_output: bool
    ) -> None:
        self.families = families
        self.length_gives_way = length_gives_way  # max_tokens is a default, to be cut to what fits
        self.counts_output = counts_output  # echo alone needs a step, whose one token is left out
        self.generations = [generation for family in families for generation in family]
        self.choice_of = {generation.request.id: i for i, generation in enumerate(self.generations)}
        leader = self.generations[0]
        self.trace_id, self.caller, self.params = leader.trace_id, leader.caller, leader.sampler.params
        self.unfinished = len(self.generations)
        self.prompt_tokens = sum(family[0].request.prompt_length for family in families)
        self.cached_tokens = 0  # of the prompts that have begun to answer
        self._unheard_leaders = {family[0].request.id: family[0].request for family in families}
        self._priority = int(leader.request.priority)  # the scheduler may raise the request's
        self._unsent: dict[int, Transcript] = {}  # by choice
        self._unsent_bytes = 0
        self._failure: ApiError | None = None
        self._changed = asyncio.Event()
        self._in_step_loop: set[int] = set()
        self._on_stop: Callable[[], None] | None = None

    def footprint(self) -> int:
        """The most bytes that it should come to hold. One choice's output is small beside its KV blocks."""
        each_token = delta_bytes(self.params.logprobs or 0)
        each_text = _READ_TEXT_BYTES if self.generations[0].reader else _TEXT_BYTES
        output = sum(each.request.max_tokens for each in self.generations[1:]) * (each_token + each_text)
        return (
            len(self.generations) * _CHOICE_BYTES
            + self.prompt_tokens * _PROMPT_TOKEN_BYTES * (1 + len(self.families[0]))
            + self.prompt_tokens * each_token * self.params.scores_prompt
            + min(output, MAX_UNSENT_BYTES)
        )

    def bill(self, *, whole_prompt: bool) -> Usage:
        """So far. A prompt counts whole from when work on it starts."""
        leaders = (family[0] for family in self.families)
        prompts = [each.request for each in leaders if whole_prompt or each.first_scheduled is not None]
        # A scored prompt is computed once, but written out for every choice.
        copies = len(self.families[0]) if self.params.scores_prompt else 1
        return Usage(
            sum(each.prompt_length for each in prompts) * copies,
            sum(each.cached_tokens or 0 for each in prompts),
            sum(each.output_tokens for each in self.generations) * self.counts_output,
        )

    @property
    def reasoning_tokens(self) -> int:
        return sum(each.reasoning_tokens for each in self.generations)

    def progress(self) -> Progress:
        requests = [each.request for each in self.generations]
        prompts = (family[0].request for family in self.families)
        return Progress(
            self.trace_id,
            self._priority,
            sum(each.stage is not Stage.FINISHED for each in requests),
            any(each.stage is Stage.RUNNING for each in requests),
            sum(max(0, each.prompt_length - each.most_computed) for each in prompts),
            sum(each.output_tokens for each in self.generations),
        )

    def put(self, delta: Delta) -> ApiError | None:
        """Returns the reason, if the job can't go on."""
        if delta.ending == "error":
            return ApiError(500 if delta.is_models_fault else 400, str(delta.detail))
        if (transcript := self._unsent.get(index := self.choice_of[delta.request_id])) is None:
            transcript = self._unsent[index] = Transcript(self.params.logprobs or 0)
        if leader := self._unheard_leaders.pop(delta.request_id, None):
            self.cached_tokens += leader.cached_tokens or 0
        self._unsent_bytes += transcript.append(delta)
        self.unfinished -= delta.ending is not None
        self._changed.set()
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            limit = f"at most {MAX_UNSENT_BYTES >> 20} MiB of an answer may wait to be sent"
            return ApiError(400, f"{limit}: read it as a stream, or lower n or max_tokens", param="n")
        return None

    def fail(self, reason: ApiError) -> None:
        self._failure = self._failure or reason
        self._changed.set()

    async def take(self, *, whole: bool = False) -> dict[int, Transcript]:
        """By choice, what has come since the last call. A failure is raised after what came before it."""
        while not self._unsent or (whole and (self.unfinished or self._failure)):
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        taken, self._unsent, self._unsent_bytes = self._unsent, {}, 0
        return taken

    @property
    def is_read(self) -> bool:
        return not (self.unfinished or self._unsent or self._failure)

    def enter_step_loop(self) -> None:
        self._in_step_loop = set(self.choice_of)

    def leave_step_loop(self, request_id: int) -> None:
        self.generations[self.choice_of[request_id]].release()
        self._in_step_loop.remove(request_id)
        if not self._in_step_loop and self._on_stop:
            on_stop, self._on_stop = self._on_stop, None
            on_stop()

    def when_stopped(self, callback: Callable[[], None]) -> None:
        if self._in_step_loop:
            self._on_stop = callback
        else:
            callback()
