"""What the benchmarks that hold the twin against the real engine share."""

import asyncio

from setpoint_engine.core.records import PAST_ALL_STEPS
from setpoint_tuner.load.client import Client
from setpoint_tuner.load.run import open_session, send_all, summarise
from setpoint_tuner.offline.records import read_report
from setpoint_tuner.slo import Slo, Target
from setpoint_tuner.twin.replay import Replayer
from testkit.processes import ADMIN_TOKEN


def run_real(url, workload, knobs=None):
    """From a client's side. Also gives the engine's report on the steps that it took."""

    async def run():
        async with open_session(ADMIN_TOKEN, patience=900) as session:
            if knobs:
                (await session.patch(f"{url}/admin/knobs", json=knobs.by_name())).raise_for_status()
            client = await Client(session, url).adapted()
            cursor = (await read_report(session, url, PAST_ALL_STEPS)).step_cursor
            return summarise(await send_all(client, workload)), await read_report(session, url, cursor)

    summary, report = asyncio.run(run())
    assert not summary.failed, summary.first_failure
    return summary, report


def run_twin(profile, workload, knobs):
    """The same requests at the same times, once, from an empty engine. Gives tokens/s and each p95."""
    replay = Replayer(profile.config, profile.cost, workload).once(knobs, Slo())
    return replay.tokens_per_second, replay.seconds


def p95s(summary):
    return {target: summary.percentiles[target]["p95"] for target in Target}
