"""`bench --sweep`: any server's capacity at an SLO, from a client's side."""

import math
from collections.abc import Callable, Iterator

from setpoint_tuner.forecast import rounded
from setpoint_tuner.load.capacity import Subject, burst_rate, measure
from setpoint_tuner.load.client import Client, Sample
from setpoint_tuner.load.run import Summary, summarise
from setpoint_tuner.load.script import Script
from setpoint_tuner.load.search import WIDEST, Search
from setpoint_tuner.slo import Slo
from setpoint_tuner.stored import Stored
from setpoint_tuner.workload import Workload


class Run(Stored):
    requests_per_second: float
    holds: bool  # after its warm-up, as is `keeps_up`
    keeps_up: bool
    summary: Summary  # of all its requests


class Sweep(Stored):
    requests_per_second: float  # the likeliest capacity; 0 if the targets held at no rate
    tokens_per_second: float  # output tokens, at that rate
    held_at: float  # in requests a second, as is `missed_at`. The capacity lies between them.
    missed_at: float | None
    warnings: list[str]
    runs: list[Run]  # in the order that they ran


async def sweep(
    client: Client,
    workload: Workload,
    slo: Slo,
    seconds: float,
    *,
    start: float | None = None,
    requests: int | None = None,
    on_run: Callable[[Run], None] = lambda _: None,
) -> Sweep:
    """`requests` fixes how many a run sends."""
    script, runs = Script(workload), list[Run]()
    search = Search(
        slo, start or await burst_rate(client, script, requests or slo.requests_needed), seconds, requests
    )

    def note(_: Subject, samples: list[Sample]) -> None:
        latest = search.slices[-1]
        runs.append(
            Run(
                requests_per_second=rounded(latest.rate),
                holds=latest.holds(slo),
                keeps_up=not latest.backlog.is_growing,
                summary=summarise(samples, slo),
            )
        )
        on_run(runs[-1])

    await measure([Subject(client, script, search)], note)
    found, answers = search.found, sum(each.summary.requests - each.summary.failed for each in runs)
    tokens_per_request = sum(each.summary.output_tokens for each in runs) / max(1, answers)
    return Sweep(
        requests_per_second=rounded(found.likeliest),
        tokens_per_second=rounded(found.likeliest * tokens_per_request),
        held_at=rounded(found.held_at),
        missed_at=rounded(found.missed_at) if math.isfinite(found.missed_at) else None,
        warnings=list(_doubts(search)),
        runs=runs,
    )


def _doubts(search: Search) -> Iterator[str]:
    if math.isinf(search.found.missed_at):
        yield "No rate missed the targets, so the capacity may be higher."
    elif search.found.held_at and search.found.width > WIDEST:
        yield f"The time ran out with a range of {search.found.width:.0%}. More --minutes would narrow it."
    held = [each for each in search.slices if each.holds(search.slo)]
    if held and all(each.is_brief for each in held):
        yield "The runs had too few requests for load to build up, so the capacity may be lower."
