"""A deployment under `setpoint up`, its traffic, and two ways to measure its capacity."""

import asyncio
import json
import statistics
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from setpoint_tuner.load.client import Client
from setpoint_tuner.load.run import open_session, send_all
from setpoint_tuner.probing.state import Measurement, Setting
from setpoint_tuner.workload import Arrival, Workload
from testkit.processes import SETPOINT
from testkit.sites import site
from testkit.traffic import sending

_SWEPT_REQUESTS = 20_000
_TARGET_FLAGS = {"timeToFirstToken": "--time-to-first-token", "interTokenLatency": "--inter-token-latency"}


@contextmanager
def deployed(spec):
    with tempfile.TemporaryDirectory() as folder, site("local", Path(folder), echo=True) as where:
        where.apply(spec)
        where.wait_until_ready()
        yield where


def lone_client(url, prompt_tokens, requests=12):
    """Its first token and its gap, in seconds. They are quick ones, since other work only slows a machine."""

    async def send():
        async with open_session(None, patience=900) as session:
            return await send_all(
                Client(session, url), Workload([Arrival(0, prompt_tokens, 8)] * requests, 1)
            )

    samples = asyncio.run(send())
    waits = [each.stamps[0] - each.sent for each in samples], [gap for each in samples for gap in each.gaps]
    return tuple(statistics.quantiles(each)[0] for each in waits)


def as_slo(first_token, gap):
    return {
        name: f"{1000 * limit:.0f}ms" for name, limit in zip(_TARGET_FLAGS, (first_token, gap), strict=True)
    }


def serve_users(where, mix, rate, seed, until):
    """`until` is given the requests so far."""

    async def serve():
        async with sending(where.url, mix, rate, seed) as samples:
            while not until(samples):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
        return samples

    return asyncio.run(serve())


def probe(where, minutes):
    done = where.run("probe", "--minutes", minutes, "--json")
    print(done.stderr, end="")
    done.check_returncode()
    return Measurement.model_validate_json(done.stdout)


def sweep(where, mix, slo, minutes, seed, rate):
    """From a client's side, on other requests. It goes past the gateway, or the next probe would copy it."""
    rows = (
        {"timestamp": each.arrival, "prompt_tokens": each.prompt_tokens, "output_tokens": each.output_tokens}
        for each in mix.draw(_SWEPT_REQUESTS, seed=seed).requests
    )
    (trace := where.manifest.with_name("trace.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    options = {"--trace": trace, "--time-unit": "s", "--minutes": minutes, "--rate": rate}
    options |= {_TARGET_FLAGS[name]: limit for name, limit in slo.items()}
    flags = [f"{name}={value}" for name, value in options.items()]
    command = [*SETPOINT, "bench", *where.engine_urls(), "--sweep", "--json", *flags]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    tokens = found["tokensPerSecond"] / (found["requestsPerSecond"] or 1)
    return Setting(
        name="sweep",
        held_at=tokens * found["heldAt"],
        capacity=found["tokensPerSecond"],
        missed_at=tokens * found["missedAt"] if found.get("missedAt") else None,
    )
