"""The autoscaler over the Azure conversation trace, against provisioning for the peak; and waking from zero.

The peak's fleet is the smallest that meets the SLO in the trace's busiest minute. The autoscaler starts from
that fleet, and pays for replicas while they load and while they drain. It has the twin's capacity figure, as
in the operator. Knobs are not tuned, so both fleets have the same replicas.
"""

import argparse
import asyncio
import math
import random
import sys
import time
from collections import deque
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from benchmarks.fleet import simulated
from benchmarks.fleet.clients import TOKEN_IDS, new_session, replay
from benchmarks.fleet.scorecard import Scorecard
from benchmarks.traffic import p95
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_gateway.config import Targets, Waking
from setpoint_tuner.controller import follow_spec
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.live.monitor import Monitor
from setpoint_tuner.live.pool import SearchPool
from setpoint_tuner.observation import forget_old_steps
from setpoint_tuner.offline.traces import read_trace
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.scaling.autoscaler import ScalingPolicy, scale, start
from setpoint_tuner.slo import Slo, Target
from tests.support.processes import ADMIN_TOKEN

# All in the trace's time.
FIRST_TOKEN, LATENCY = 5, 45
LOAD_SECONDS, PASS_SECONDS, RUN_UP_SECONDS, FLAP_SECONDS = 30, 8, 120, 120
POLICY = ScalingPolicy(0, 12, slo=Slo(95, {Target.FIRST_TOKEN: FIRST_TOKEN, Target.LATENCY: LATENCY}))


def targets_at(speed):
    return Targets(time_to_first_token=FIRST_TOKEN / speed, latency=LATENCY / speed)


def schedule(requests, speed):
    for each in requests:
        prompt = random.choices(TOKEN_IDS, k=math.ceil(each.prompt_tokens / speed))
        yield (each.arrival - requests[0].arrival) / speed, prompt, math.ceil(each.output_tokens / speed)


def percentiles(answers, speed):
    return speed * p95(each.first_token for each in answers), speed * p95(each.latency for each in answers)


def replicas_for_peak(requests, fewest, hardware):
    speed = hardware.scale

    def between(begin, end):
        return [each for each in requests if begin <= each.arrival < end]

    def tokens_from(begin):
        return sum(each.prompt_tokens + each.output_tokens for each in between(begin, begin + 60))

    peak = max(range(0, int(requests[-1].arrival), 10), key=tokens_from)
    run_up, busiest = between(peak - RUN_UP_SECONDS, peak), between(peak, peak + 60)
    for replicas in range(fewest, POLICY.max_replicas):
        with (
            simulated.engines(hardware, replicas) as engines,
            simulated.gateway(engines.serving, targets=targets_at(speed)) as gateway,
        ):
            answers = asyncio.run(replay(schedule(run_up + busiest, speed), [gateway.url]))
        first_token, latency = percentiles(answers[len(run_up) :], speed)
        print(
            f"At the peak, {replicas} replicas give p95s of {first_token:.1f} s and {latency:.1f} s",
            flush=True,
        )
        if first_token <= FIRST_TOKEN and latency <= LATENCY:
            if replicas == fewest > 1:
                return replicas_for_peak(requests, fewest - 1, hardware)  # fewer still may do
            return replicas
    sys.exit("no fleet meets the SLO at the peak")


class TraceTime:
    """Puts observations on the trace's clock. Lengths stay divided, so tokens and steps are long ones."""

    def __init__(self, speed):
        self.origin, self._speed = time.time(), speed
        self._known = {}

    def moment(self, value):
        return value and self.origin + (value - self.origin) * self._speed

    def observation(self, seen):
        known, self._known = self._known, {}

        def converted(records, convert):
            # The monitor gives the same records again each pass. Holding one keeps its id from being reused.
            pairs = {id(each): known.get(id(each)) or (each, convert(each)) for each in records}
            self._known |= pairs
            return [new for _, new in pairs.values()]

        def replica(each):
            steps = deque(converted(each.steps, self._step))
            forget_old_steps(steps, self.moment(time.time()))
            return replace(each, knobs_since=self.moment(each.knobs_since), steps=list(steps))

        outcomes = seen.outcomes and converted(seen.outcomes, self._outcome)
        return replace(seen, replicas=list(map(replica, seen.replicas)), outcomes=outcomes)

    def _step(self, step):
        return replace(step, start=self.moment(step.start), seconds=step.seconds * self._speed)

    def _outcome(self, outcome):
        times = ("arrival", "dispatch", "first_token", "last_token", "end")
        return replace(outcome, **{name: self.moment(getattr(outcome, name)) for name in times})


async def autoscale(engines, gateway, traffic, hardware, advisor):
    """The answers, each change as (time, replicas), and the replica-seconds."""
    speed = hardware.scale
    tuning = Policy(Mode.DISABLED, POLICY.slo, {Knob.SEQUENCES: hardware.max_num_seqs})
    clock = TraceTime(speed)
    origin = last = clock.origin
    state, changes, replica_seconds = start(len(engines.serving), origin), [(0, len(engines.serving))], 0
    tuner = follow_spec(None, tuning, origin)

    def think(seen, now):
        nonlocal tuner
        observation = clock.observation(seen)
        advice = advisor.advise(tuner, observation, tuning, now)
        tuner = tuner.model_copy(update={"forecast": advice.forecast or tuner.forecast})
        capacity = tuner.forecast.trusted_capacity if tuner.forecast else None
        return scale(state, observation, now, POLICY, capacity)

    answers = asyncio.create_task(traffic)
    async with new_session() as session:
        monitor = Monitor(session)
        while not answers.done():
            await asyncio.sleep(PASS_SECONDS / speed)
            seen = await monitor.observe({url: url for url in engines.serving}, [gateway.url], ADMIN_TOKEN)
            now = clock.moment(time.time())
            replica_seconds, last = replica_seconds + engines.alive * (now - last), now
            state = await asyncio.to_thread(think, seen, now)
            if state.replicas != len(engines.serving):
                changes.append((now - origin, state.replicas))
                print(f"{now - origin:5.0f} s: {state.replicas} replicas. {state.reason}", flush=True)
                while len(engines.serving) < state.replicas:
                    await asyncio.to_thread(engines.add, LOAD_SECONDS / speed)
                while len(engines.serving) > state.replicas:
                    engines.drain_newest()
                gateway.list_engines(engines.serving)
    return await answers, changes, replica_seconds


def run_autoscaled(requests, replicas, hardware):
    speed = hardware.scale
    settings = {"targets": targets_at(speed), "waking": Waking(hold_seconds=600 / speed, model="tiny")}
    with (
        simulated.engines(hardware, replicas) as engines,
        simulated.gateway(engines.serving, **settings) as gateway,
        closing(SearchPool()) as pool,
    ):
        traffic = replay(schedule(requests, speed), [gateway.url])
        return asyncio.run(autoscale(engines, gateway, traffic, hardware, Advisor(pool)))


def count_flaps(changes):
    """Changes that the next one undid soon after."""
    moves = [(when, after - before) for (_, before), (when, after) in pairwise(changes)]
    return sum(
        one * other < 0 and then - when < FLAP_SECONDS for (when, one), (then, other) in pairwise(moves)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="AzureLLMInferenceTrace_conv.csv")
    parser.add_argument("--minutes", type=float, default=60, help="of the trace, from its start")
    parser.add_argument(
        "--speed", type=int, default=8, help="divides lengths and times; higher needs more CPU"
    )
    parser.add_argument("--fewest", type=int, default=4, help="replicas to try first for the peak")
    parser.add_argument("--max-num-seqs", type=int, default=Knobs().max_num_seqs, help="in both fleets")
    args = parser.parse_args()
    speed = args.speed
    hardware = simulated.Hardware("llama2-70b-8xa100", max_num_seqs=args.max_num_seqs, scale=speed)
    requests = [each for each in read_trace(args.trace).requests if each.arrival < 60 * args.minutes]
    card = Scorecard(hardware, f"A replica loads for {LOAD_SECONDS} s. All times are the trace's.")

    (woken,), *_ = run_autoscaled(requests[:1], 0, hardware)
    card.check(f"from zero, the first request got a {woken.status}", "a whole answer", woken.is_whole)
    peak = replicas_for_peak(requests, args.fewest, hardware)
    answers, changes, replica_seconds = run_autoscaled(requests, peak, hardware)
    # Either fleet is paid for until the last answer.
    seconds = speed * (max(each.due + each.latency for each in answers if each.is_whole) - answers[0].due)
    mean = replica_seconds / seconds

    first_token, latency = percentiles(answers, speed)
    card.check(f"p95 first token is {first_token:.1f} s", f"{FIRST_TOKEN} s", first_token <= FIRST_TOKEN)
    card.check(f"p95 latency is {latency:.1f} s", f"{LATENCY} s", latency <= LATENCY)
    print(
        f"     {sum(each.status == 503 for each in answers)} of {len(answers)} were shed, and count as misses"
    )
    hours = seconds / 3600
    card.check(f"{mean * hours:.2f} replica-hours", f"under the peak's {peak * hours:.2f}", mean < peak)
    flaps = count_flaps(changes)
    card.check(
        f"{len(changes) - 1} changes, {flaps} undone within {FLAP_SECONDS} s", "none undone", not flaps
    )
    cut = sum(not each.is_whole and each.status != 503 for each in answers)
    drained = sum(max(0, before - after) for (_, before), (_, after) in pairwise(changes))
    card.check(f"{cut} streams were cut, as {drained} replicas drained", "none, of some", drained and not cut)
    card.exit()


if __name__ == "__main__":
    main()
