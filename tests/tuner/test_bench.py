"""How `bench` judges servers that aren't ours, and finds their capacity."""

import asyncio
import json
import math
import time

import pytest
from aiohttp import web

from setpoint_tuner.load.client import Client, Sample
from setpoint_tuner.load.run import send_all, summarise
from setpoint_tuner.load.sweep import sweep
from setpoint_tuner.load.waits import is_lost_cause, judge
from setpoint_tuner.mixes import MIXES
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.workload import Arrival, Workload
from testkit.engines.gateways import fake_server
from testkit.simulation.clock import run_virtually

ROLE, EMPTY = {"delta": {"role": "assistant", "content": ""}}, {"text": ""}
FOUR_TOKENS, LAST = {"delta": {"content": "a b c d"}}, {"delta": {}, "finish_reason": "length"}


async def four_answers(session, choices, *, usage=20, opening=(), refuses=None):
    """Asks for 20 tokens. Returns the samples, and when the server began on each one's `choices`."""
    began = []

    async def handle(request):
        if refuses in (body := await request.json()):
            return web.json_response({"error": {"message": f"unknown field {refuses}"}}, status=400)
        await (reply := web.StreamResponse()).prepare(request)

        async def send(*events):
            await reply.write("".join(f"data: {json.dumps(each)}\n\n" for each in events).encode())

        await send(*({"choices": [each]} for each in opening))
        await asyncio.sleep(0.01)  # so that the client reads those first
        began.append(time.monotonic())
        await send(*({"choices": [each]} for each in choices))
        if "stream_options" in body:
            await send({"choices": [], "usage": {"completion_tokens": usage}})
        await reply.write(b"data: [DONE]\n\n")
        return reply

    async with fake_server(handle) as url:
        client = await Client(session, url, "m").adapted()
        return await send_all(client, Workload([Arrival(0, 5, 20)] * 4, clients=1)), began[-4:]


@pytest.mark.parametrize("opening", [[ROLE], [EMPTY], [ROLE, {"delta": {"content": None, "id": "x"}}]])
async def test_an_empty_chunk_is_no_token(session, opening):
    samples, began = await four_answers(session, [FOUR_TOKENS] * 5 + [LAST], opening=opening)
    assert all(each.stamps[0] >= moment for each, moment in zip(samples, began, strict=True))
    assert [len(each.stamps) for each in samples] == [5] * 4
    assert summarise(samples).warnings == [
        "80 tokens came in 20 chunks, and interTokenLatency is between chunks."
    ]


async def test_a_token_with_no_text_counts_when_usage_shows_it(session):
    samples, _ = await four_answers(session, [EMPTY, {"text": "x"}] * 10, opening=[ROLE])
    assert [len(each.stamps) for each in samples] == [20] * 4 and not summarise(samples).warnings


async def test_usage_is_still_asked_for_when_ignore_eos_is_refused(session):
    samples, _ = await four_answers(session, [FOUR_TOKENS] * 5 + [LAST], refuses="ignore_eos")
    assert summarise(samples).output_tokens == 80


async def test_a_count_without_usage_is_said_to_be_of_chunks(session):
    samples, _ = await four_answers(session, [FOUR_TOKENS] * 5 + [LAST], refuses="stream_options")
    assert summarise(samples).warnings == [
        "4 of 4 answers had no usage, so each chunk is counted as one token."
    ]


async def test_short_answers_get_a_warning(session):
    summary = summarise((await four_answers(session, [{"text": "x"}] * 3, usage=3))[0])
    assert summary.output_tokens == 12 and summary.warnings[0].startswith("4 of 4 answers were shorter")


async def test_an_answer_with_no_token_is_a_failure(session):
    summary = summarise((await four_answers(session, [LAST], usage=0, opening=[ROLE]))[0])
    assert (summary.failures, summary.output_tokens) == ({"an empty answer": 4}, 0)


async def test_a_large_event_is_read(session):
    summary = summarise((await four_answers(session, [{"text": "x" * 700_000}]))[0])
    assert (summary.failed, summary.output_tokens) == (0, 80)


def answered(sent=0.0, wait=0.1):
    """Ten tokens, 10 ms apart."""
    stamps = [sent + wait + index / 100 for index in range(10)]
    return Sample(sent, stamps, stamps[-1], output_tokens=10, has_usage=True)


FAILED = Sample(0, ended=0.001, error="HTTP 503")


@pytest.mark.parametrize("target", Target)
def test_failures_are_misses_of_every_target(target):
    slo = Slo(95, {target: 1})
    assert judge([answered()] * 95 + [FAILED] * 5, slo).met
    assert judge([answered()] * 94 + [FAILED] * 6, slo).missed == [target]


async def test_a_run_stops_once_it_cannot_meet_the_slo(session):
    async def handle(_):
        return web.Response(status=503)

    workload = Workload([Arrival(0, 5, 10)] * 100, clients=1)
    async with fake_server(handle) as url:
        give_up = is_lost_cause(workload, Slo(95, {Target.LATENCY: 1}))
        assert len(await send_all(Client(session, url), workload, give_up=give_up)) == 6


class Queue:
    """A client of a server that takes a tenth of a second for each request, one at a time."""

    def __init__(self, most_wait=math.inf, seconds=0.1):
        self.most_wait, self.seconds, self.free = most_wait, seconds, 0

    async def send(self, what, sample):
        now = time.monotonic()
        if self.free - now > self.most_wait:
            sample.ended, sample.error = now, "HTTP 503"
        else:
            self.free = max(self.free, now) + self.seconds
            vars(sample).update(vars(answered(sample.sent, self.free - sample.sent)))
            await asyncio.sleep(sample.ended - now)
        return sample


def swept(server, targets, **options):
    evenly = Workload([Arrival(index, 5, 10) for index in range(100)])
    return run_virtually(sweep(server, evenly, Slo(95, targets), 1800, **options))


@pytest.mark.parametrize("start", [None, 0.5, 9, 200])
@pytest.mark.parametrize(
    ("targets", "most_wait", "capacity"),
    [
        ({Target.FIRST_TOKEN: 0.15}, math.inf, 10),
        ({Target.INTER_TOKEN: 0.05}, math.inf, 10),  # a queue never shows in the gaps
        ({Target.LATENCY: 60}, 0.15, 10 / 0.95),  # it sheds, so only failures show
    ],
)
def test_a_sweep_brackets_the_capacity_of_a_queue(targets, most_wait, capacity, start):
    found = swept(Queue(most_wait), targets, start=start)
    assert found.held_at <= capacity <= found.missed_at <= 1.15 * found.held_at
    assert found.tokens_per_second == pytest.approx(10 * found.requests_per_second, rel=0.01)
    assert not found.warnings


def test_a_sweep_ends_when_every_rate_holds_or_none_does():
    endless = swept(Queue(seconds=0), {Target.FIRST_TOKEN: 1}, start=1, requests=80)
    assert (endless.held_at, endless.missed_at) == (4096, None) and "may be higher" in endless.warnings[0]
    hopeless = swept(Queue(), {Target.FIRST_TOKEN: 0.01}, start=8)
    assert (hopeless.held_at, hopeless.missed_at) == (0, 0.25)


def test_a_sweep_that_runs_out_of_time_says_how_wide_its_range_is():
    bursts = MIXES["bursty"].draw(1000)
    found = run_virtually(sweep(Queue(), bursts, Slo(95, {Target.FIRST_TOKEN: 2}), 60))
    assert found.missed_at > 1.15 * found.held_at and "More --minutes" in found.warnings[0]
