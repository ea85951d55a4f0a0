"""Turns what vLLM's scheduler does into step records, request records, load and usage."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from setpoint_engine.core.knobs import Knob
from setpoint_engine.core.lease import KnobsInForce
from setpoint_engine.core.records import (
    Ending,
    Ledger,
    OpenRecord,
    RequestRecord,
    StepRecord,
    salted_prefixes,
)
from setpoint_engine.core.wire import PRIORITY_HEADER, REQUEST_ID_HEADER, Progress, Usage, is_probe
from setpoint_vllm.limits import Limits
from setpoint_vllm.pipeline import Pipeline
from setpoint_vllm.tagging import REPEAT_TAG

_USAGES_KEPT = 4096
_TRIES_TO_DISPLACE = 4
_ENDINGS: dict[str, Ending] = {
    "FINISHED_LENGTH_CAPPED": "length",
    "FINISHED_ABORTED": "abort",
    "FINISHED_ERROR": "error",
}
_QUEUED = ("WAITING", "PREEMPTED")  # the other ways to wait are for a grammar or a transfer


class Crowd(NamedTuple):
    """After a step was planned."""

    blocks: int
    running: int
    lacked_blocks: bool


@dataclass(eq=False, slots=True)
class Track:
    """One of vLLM's requests: a single choice for a single prompt."""

    request: Any
    trace_id: str
    arrival: float
    revision: int
    tries_to_displace: int  # if a gateway gave it its priority, until it has taken another's place
    is_first_choice: bool
    cached_tokens: int | None = None  # once it has started
    queued: float | None = None
    preemptions: int = 0
    most_computed: int = 0
    output_times: list[float] = field(default_factory=list)

    @property
    def is_queued(self) -> bool:
        return _name_of(self.request.status) in _QUEUED

    @property
    def prefixes(self) -> str:
        """Up to its first image, since all images have the same tokens."""
        request = self.request
        images = (each.mm_position.offset for each in request.mm_features or ())
        tokens = request.all_token_ids[: min([self.most_computed, *images])]
        return salted_prefixes(tokens, (request.cache_salt or "").encode(errors="surrogatepass"))

    @property
    def usage(self) -> Usage:
        """A prompt counts whole from when work on it starts, and once for all its choices."""
        if self.cached_tokens is None or not self.is_first_choice:
            return Usage(0, 0, self.request.num_output_tokens)
        return Usage(self.request.num_prompt_tokens, self.cached_tokens, self.request.num_output_tokens)


class Recorder(Ledger):
    def __init__(self, stages: int) -> None:
        super().__init__()
        self.tracks: dict[str, Track] = {}  # by vLLM's id
        self.is_short_of_memory = False
        self._usages: OrderedDict[str, Usage] = OrderedDict()  # of what has ended, by trace id
        self._in_flight: deque[tuple[object, StepRecord]] = deque()
        self._pipeline = Pipeline(stages)
        self._lease: tuple[str | None, float] = (None, -math.inf)  # the last that a step ran under, and when

    def arrived(self, request: Any, arrival: float, revision: int) -> None:
        tags = request.trace_headers or {}
        track = Track(
            request,
            tags.get(REQUEST_ID_HEADER, ""),
            arrival,
            revision,
            _TRIES_TO_DISPLACE * (PRIORITY_HEADER in tags),
            REPEAT_TAG not in tags,
        )
        self.tracks.setdefault(request.request_id, track)

    def scheduled(self, plan: Any, limits: Limits, knobs: KnobsInForce, crowd: Crowd, now: float) -> None:
        blocks, running, lacked_blocks = crowd
        if knobs.lease:
            self._lease = (knobs.lease, now)
        for request_id in plan.preempted_req_ids or ():
            self.tracks[request_id].preemptions += 1
        prefill = recomputed = decodes = prefill_context = decode_context = 0
        held_by: set[Knob] = set()
        tracks = self.tracks
        for request_id, tokens in plan.num_scheduled_tokens.items():
            track = tracks[request_id]
            request = track.request
            end = request.num_computed_tokens  # it already counts this step
            start = end - tokens
            if track.cached_tokens is None:
                track.cached_tokens, track.queued = start, max(0, now - track.arrival)
            if start >= request.num_prompt_tokens and start >= request.num_tokens - 1:
                decodes += 1
                decode_context += start + 1
            else:
                prefill += tokens
                prefill_context += tokens * (start + end + 1) // 2
                recomputed += max(0, min(end, track.most_computed) - start)
                if tokens == limits.chunk and end < request.num_tokens:
                    held_by.add(Knob.CHUNK)
            if end > track.most_computed:
                track.most_computed = end

        waiting, preemptions = len(self.tracks) - running, len(plan.preempted_req_ids or ())
        if prefill and plan.total_num_scheduled_tokens >= limits.budget:
            held_by.add(Knob.BUDGET)
        if waiting and running >= limits.sequences:
            held_by.add(Knob.SEQUENCES)
        if lacked_blocks:
            held_by.add(Knob.MEMORY)
        self.is_short_of_memory = Knob.MEMORY in held_by
        if plan.num_scheduled_tokens or preemptions:
            shape = (prefill, recomputed, decodes, 0, prefill_context + decode_context)
            load = (blocks, running, waiting, preemptions, tuple(sorted(held_by)))
            self._in_flight.append((plan, StepRecord(now, 0, knobs.revision, *shape, *load, decode_context)))

    def completed(self, plan: Any, outputs: Iterable[Any], revision: int, now: float) -> None:
        sampled = 0
        for output in outputs:
            if track := self.tracks.get(output.request_id):
                # An embedding counts as one token, so that such traffic has a throughput too.
                if tokens := len(output.new_token_ids) or output.pooling_output is not None:
                    track.output_times.append(now)
                    sampled += tokens
                if output.finish_reason is not None and track.request.is_finished():
                    self._end(track, revision, now)
        if self._in_flight and self._in_flight[0][0] is plan:
            step = self._in_flight.popleft()[1]
            seconds = self._pipeline.stage_seconds(step.start, now)
            timing: dict[str, Any] = {"seconds": seconds, "overlaps": self._pipeline.stages > 1}
            is_for_probe = is_probe(self._lease[0]) and self._lease[1] >= step.start
            self.add_step(
                replace(step, start=now - seconds, sampled=sampled, **timing), is_for_probe=is_for_probe
            )
        else:
            self._pipeline.skip_empty_step()

    def were_shed(self, arrivals: Iterable[float]) -> None:
        for arrival in arrivals:
            self.add_request(RequestRecord("", arrival, 0, 0, 0, None, (), 0, "shed", None))

    def sweep_finished(self, revision: int, now: float) -> None:
        for track in [each for each in self.tracks.values() if each.request.is_finished()]:
            self._end(track, revision, now)

    def forget_open_work(self) -> None:
        self.tracks.clear()
        self._in_flight.clear()

    def progress(self) -> list[Progress]:
        """For each of users' HTTP requests, which may have several prompts and choices."""
        sums: dict[str, Progress] = {}
        for track in list(self.tracks.values()):
            request = track.request
            key, left = track.trace_id or request.request_id, request.num_prompt_tokens - track.most_computed
            fields = (
                key,
                request.priority,
                1,
                _name_of(request.status) == "RUNNING",
                left if left > 0 and track.is_first_choice else 0,
                request.num_output_tokens,
            )
            one = tuple.__new__(Progress, fields)  # a third of the time of a NamedTuple's own constructor
            sums[key] = _together(sums[key], one) if key in sums else one
        return [each for key, each in sums.items() if not is_probe(key)]

    def still_open(self) -> list[tuple[str, OpenRecord]]:
        tracks = list(self.tracks.values())
        return [(each.trace_id, OpenRecord.of(each.arrival, each.output_times)) for each in tracks]

    def is_open(self, trace_id: str) -> bool:
        return any(each.trace_id == trace_id for each in list(self.tracks.values()))

    def usage_of(self, trace_id: str) -> Usage | None:
        """Of its parts that have ended."""
        return self._usages.get(trace_id)

    def _end(self, track: Track, revision: int, now: float) -> None:
        request, times = track.request, track.output_times
        record = RequestRecord(
            trace_id=track.trace_id,
            arrival=track.arrival,
            prompt_tokens=request.num_prompt_tokens,
            cached_tokens=track.cached_tokens or 0,
            output_tokens=max(request.num_output_tokens, len(times)),
            first_token=times[0] - track.arrival if times else None,
            gaps_ms=tuple([round(1000 * (later - earlier)) for earlier, later in pairwise(times)]),
            latency=now - track.arrival,
            ending=_ENDINGS.get(request.status.name, "stop"),
            revision=revision if revision == track.revision else None,
            queued=track.queued,
            preemptions=track.preemptions,
            lease=self._lease[0] if self._lease[1] >= track.arrival else None,
            prefixes=track.prefixes,
        )
        self.add_request(record)
        before = self._usages.get(track.trace_id, (0, 0, 0))
        self._usages[track.trace_id] = Usage(*map(sum, zip(before, track.usage, strict=True)))
        if len(self._usages) > _USAGES_KEPT:
            self._usages.popitem(last=False)
        del self.tracks[request.request_id]  # last, so that another thread never finds it in neither place


@cache
def _name_of(status: Enum) -> str:
    """An enum's own `name` is a slow descriptor."""
    return status.name


def _together(first: Progress, other: Progress) -> Progress:
    return first._replace(
        sequences=first.sequences + other.sequences,
        is_running=first.is_running or other.is_running,
        prompt_left=first.prompt_left + other.prompt_left,
        output_tokens=first.output_tokens + other.output_tokens,
    )
