"""One HTTP request's work, from when the engine takes it until its last token has been read."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from setpoint_engine.core.request import Stage
from setpoint_engine.core.wire import Progress, Usage
from setpoint_engine.server.errors import ApiError
from setpoint_engine.server.generation import Delta, Generation


class Job:
    """The generations of one HTTP request, in the order of their choices."""

    def __init__(self, families: Sequence[Sequence[Generation]], *, length_gives_way: bool) -> None:
        self.families = families
        self.length_gives_way = length_gives_way  # max_tokens is a default, to be cut to what fits
        self.generations = [generation for family in families for generation in family]
        self.choice_of = {generation.request.id: i for i, generation in enumerate(self.generations)}
        self.inbox: asyncio.Queue[Delta | ApiError] = asyncio.Queue()
        self.trace_id = self.generations[0].trace_id
        self._priority = int(self.generations[0].request.priority)  # the scheduler may raise the request's

    def usage(self) -> Usage:
        """So far. A prompt counts whole from when work on it starts."""
        prompts = [family[0].request for family in self.families if family[0].first_scheduled is not None]
        return Usage(
            sum(each.prompt_length for each in prompts),
            sum(each.cached_tokens or 0 for each in prompts),
            sum(each.request.output_length for each in self.generations),
        )

    def progress(self) -> Progress:
        requests = [each.request for each in self.generations]
        prompts = (family[0].request for family in self.families)
        return Progress(
            self.trace_id,
            self._priority,
            sum(each.stage is not Stage.FINISHED for each in requests),
            any(each.stage is Stage.RUNNING for each in requests),
            sum(max(0, each.prompt_length - each.most_computed) for each in prompts),
            sum(each.output_length for each in requests),
        )

    async def __aiter__(self) -> AsyncIterator[Delta]:
        unfinished = len(self.generations)
        while unfinished:
            if not self.inbox.empty():
                await asyncio.sleep(0)  # or a backlog of deltas would keep the event loop to itself
            delta = await self.inbox.get()
            if isinstance(delta, ApiError):
                raise delta
            if delta.ending == "error":
                raise ApiError(400, str(delta.detail))
            unfinished -= delta.ending is not None
            yield delta
