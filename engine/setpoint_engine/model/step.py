"""One step through the model: the decoder on one flat batch, then sampling, which also checks any drafts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from setpoint_engine.core.plan import Chunk
from setpoint_engine.kernels.interface import FlatBatch
from setpoint_engine.model.parallel.group import ShardGroup
from setpoint_engine.model.parallel.shard import Shard
from setpoint_engine.model.sampling.batch import DeviceSampling, HostSampling, Outcome
from setpoint_engine.model.sampling.row import Sampler, Token

# Takes a request's token that was drafted rightly, before its next is drawn. False if the request has ended.
Accept = Callable[[int, Token], bool]
_Ending = tuple[Chunk, int]  # a chunk, and the row of the batch that follows it


@dataclass
class Workings:
    """What all of a runner's steps share."""

    shards: ShardGroup
    vocab_size: int
    workspace_bytes: tuple[int, int]
    threads: int
    rows_sampled: int = 0


class Step:
    """In order: `forward`, `sample`, `finish`. On a device, the first two only queue their work."""

    def __init__(
        self, workings: Workings, chunks: Sequence[Chunk], batch: FlatBatch, *, is_short_of_blocks: bool
    ) -> None:
        self.ran_out_of_memory = is_short_of_blocks
        self._workings, self._shards = workings, workings.shards
        self._chunks, self._batch = chunks, batch
        self._has_run = False
        self._outcomes: dict[int, Outcome] = {}
        self._advanced: set[int] = set()  # requests whose drafts have begun to be accepted
        self._sampling: HostSampling | DeviceSampling | None = None

    def fill_in(self, tokens: Mapping[int, int]) -> None:
        """By request id, last known tokens that were still being drawn when this step was planned."""
        ids, lasts = self._batch.token_ids.numpy(), self._batch.query_starts.numpy()[1:] - 1
        filled = np.array([tokens.get(each.request_id, -1) if each.samples else -1 for each in self._chunks])
        ids[lasts[filled >= 0]] = filled[filled >= 0]

    def forward(self) -> None:
        self._has_run = bool(self._chunks) and self._forward(self._batch)

    def sample(self, samplers: Mapping[int, Sampler], accept: Accept | None = None) -> None:
        """A request with no sampler has ended since the step was planned."""
        if not self._chunks or (self._has_run and self._sample(self._chunks, samplers, accept)):
            return
        # Running a token again only writes the same KV again.
        self.ran_out_of_memory, ids = True, iter(self._batch.token_ids.tolist())
        chunks = [replace(chunk, tokens=[next(ids) for _ in chunk.tokens]) for chunk in self._chunks]
        parts = _halves(chunks)[::-1]
        while parts:
            done = self._advanced | self._outcomes.keys()
            if not (chunks := [chunk for chunk in parts.pop() if chunk.request_id not in done]):
                continue
            if self._forward(FlatBatch.of(chunks)) and self._sample(chunks, samplers, accept):
                self.finish()
            else:
                parts += reversed(_halves(chunks))

    def wait(self) -> dict[int, int]:
        """By request id, the tokens that were drawn."""
        if isinstance(self._sampling, DeviceSampling):
            return self._sampling.wait()
        return {key: each.id if isinstance(each, Token) else 0 for key, each in self._outcomes.items()}

    def finish(self) -> dict[int, Outcome]:
        if self._sampling:
            self._sampling.finish()
        self._sampling = None
        return self._outcomes

    def _forward(self, batch: FlatBatch) -> bool:
        """False if memory ran out, as with the next."""
        for_sampling, per_token = self._workings.workspace_bytes
        has_room = all(
            self._shards.ask(Shard.prepare, batch, for_sampling + per_token * len(batch.token_ids))
        )
        return has_room and self._fits(lambda: self._shards.run(Shard.forward))

    def _sample(
        self, chunks: Sequence[Chunk], samplers: Mapping[int, Sampler], accept: Accept | None
    ) -> bool:
        sampling = (
            DeviceSampling(self._outcomes, self._shards.local.device)
            if self._shards.local.queues_work
            else HostSampling(self._outcomes, self._workings.threads)
        )

        def work() -> None:
            ends = zip(chunks, accumulate([len(chunk.tokens) for chunk in chunks]), strict=True)
            live = [(chunk, end) for chunk, end in ends if chunk.request_id in samplers]
            for chunk, end in live:
                if (sampler := samplers[chunk.request_id]).params.scores_prompt:
                    self._score_prompt(sampling, sampler, chunk, end)
            for group in _groups([each for each in live if each[0].samples], sampling.rows):
                self._draw(sampling, group, samplers, accept)
            self._sampling = sampling

        return self._fits(work)

    def _fits(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except torch.OutOfMemoryError:
            if self._shards.followers:  # they are midway through the step, and can't be called back
                raise
            return False
        return True

    def _score_prompt(
        self, sampling: HostSampling | DeviceSampling, sampler: Sampler, chunk: Chunk, end: int
    ) -> None:
        unscored, offset = sampler.unscored_positions(chunk.start, chunk.end), end - chunk.end
        for first in range(0, len(unscored), sampling.rows):
            positions = unscored[first : first + sampling.rows]
            logits = self._logits(range(positions.start + offset, positions.stop + offset))
            sampling.score_prompt(sampler, positions, logits)

    def _draw(
        self,
        sampling: HostSampling | DeviceSampling,
        group: Sequence[_Ending],
        samplers: Mapping[int, Sampler],
        accept: Accept | None,
    ) -> None:
        """Each token is drawn just as it would be with no draft. If the draft had it, so is the next."""
        chunks = [chunk for chunk, _ in group]
        if not any([chunk.drafts for chunk in chunks]):  # noqa: C419
            logits = self._logits([end - 1 for _, end in group])
            return sampling.draw({chunk.request_id: samplers[chunk.request_id] for chunk in chunks}, logits)
        assert accept
        logits = self._logits([row for chunk, end in group for row in range(end - 1 - chunk.drafts, end)])
        going = list(zip(chunks, accumulate((1 + each.drafts for each in chunks), initial=0), strict=False))
        for place in count():
            rows = self._shards.local.device.upload(np.array([first + place for _, first in going]))
            drawing = {chunk.request_id: samplers[chunk.request_id] for chunk, _ in going}
            sampling.draw(drawing, logits.index_select(0, rows))
            sampling.finish()
            if not (going := [each for each in going if self._goes_on(each[0], place, accept)]):
                break
        return None

    def _goes_on(self, chunk: Chunk, place: int, accept: Accept) -> bool:
        token = self._outcomes[chunk.request_id]
        if place == chunk.drafts or not isinstance(token, Token) or token.id != chunk.tokens[1 + place]:
            return False
        del self._outcomes[chunk.request_id]
        self._advanced.add(chunk.request_id)
        return accept(chunk.request_id, token)

    def _logits(self, rows: Sequence[int]) -> Tensor:
        self._workings.rows_sampled += len(rows)
        return self._shards.run(Shard.logits, rows)[:, : self._workings.vocab_size].contiguous()


def _groups(endings: Sequence[_Ending], most_rows: int) -> Iterator[Sequence[_Ending]]:
    first = rows = 0
    for index, (chunk, _) in enumerate(endings):
        if (rows := rows + 1 + chunk.drafts) > most_rows:
            yield endings[first:index]
            first, rows = index, 1 + chunk.drafts
    if rows:
        yield endings[first:]


def _halves(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """In the order that they must run."""
    if len(chunks) > 1:
        return [list(chunks[: len(chunks) // 2]), list(chunks[len(chunks) // 2 :])]
    (chunk,) = chunks
    if chunk.drafts:
        return [[replace(chunk, tokens=chunk.tokens[: -chunk.drafts], drafts=0)]]
    if not (half := len(chunk.tokens) // 2):
        raise torch.OutOfMemoryError("the device has no room to run even one token")
    first = replace(chunk, tokens=chunk.tokens[:half], samples=False)
    return [[first], [replace(chunk, tokens=chunk.tokens[half:], start=first.end)]]
