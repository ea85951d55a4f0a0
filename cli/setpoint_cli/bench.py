"""`setpoint bench`."""

import asyncio
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from setpoint_cli.progress import progress_bar
from setpoint_cli.support import CommandError, explained
from setpoint_cli.traffic_options import TimeUnit, base_url

if TYPE_CHECKING:
    from setpoint_tuner.bench.run import Summary
    from setpoint_tuner.workload import Workload

_SYNTHETIC_REQUESTS = 64


def bench(
    url: Annotated[str, Argument(help="Any OpenAI-compatible server.")],
    workload: Annotated[
        Literal["single", "chat", "rag", "bursty", "judge"] | None,
        Option(help="A synthetic mix.", show_default="chat"),
    ] = None,
    trace: Annotated[Path | None, Option(help="Replay this instead, at its own times.")] = None,
    rate: Annotated[float | None, Option(help="An open loop, at so many requests a second.")] = None,
    concurrency: Annotated[
        int | None, Option(min=1, max=20000, help="A closed loop, of so many clients.")
    ] = None,
    requests: Annotated[
        int | None,
        Option(min=1, max=1_000_000, help="How many to send.", show_default="64, or the whole trace"),
    ] = None,
    model: Annotated[str | None, Option(help="By default, the first that the server lists.")] = None,
    api_key: Annotated[str | None, Option(envvar="SETPOINT_API_KEY", help="Sent as a bearer token.")] = None,
    prompts: Annotated[
        Literal["tokens", "text", "chat"], Option(help="Token ids give exact lengths; words are close.")
    ] = "tokens",
    timeout: Annotated[int, Option(min=1, help="Seconds until a request counts as failed.")] = 600,
    seed: Annotated[int, Option(help="For a mix's lengths and times.")] = 0,
    time_unit: TimeUnit = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Send a synthetic mix or a trace to a server.

    By default, a mix is sent all at once.

    \b
    Examples:
      setpoint bench http://127.0.0.1:8000 --workload chat --rate 0.5
      setpoint bench http://127.0.0.1:8000 --workload judge --concurrency 8
      setpoint bench http://127.0.0.1:8000 --trace requests.csv --requests 500
    """
    from setpoint_tuner.bench.client import BenchError, Client
    from setpoint_tuner.bench.run import open_session, send_all, summarise

    if (workload and trace) or (rate is not None and concurrency):
        raise CommandError(
            "give only one of --workload and --trace, and only one of --rate and --concurrency"
        )
    if rate is not None and not 0 < rate < math.inf:
        raise CommandError(f"--rate must be a number above 0, not {rate}")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise CommandError("--api-key must be printable ASCII")
    url = base_url(url)
    traffic = (
        _from_trace(trace, time_unit, requests) if trace else _from_mix(workload or "chat", requests, seed)
    )
    if not (trace or rate or concurrency):
        concurrency = 1 if workload == "single" else len(traffic.requests)
    traffic = replace(traffic.at_rate(rate) if rate else traffic, clients=concurrency)

    async def run() -> "Summary":
        async with open_session(api_key, timeout) as session:
            client = await Client(session, url, model, prompts).adapted()
            if not client.fixes_length:
                print("The server refuses ignore_eos, so answers may end early.", file=sys.stderr)
            with progress_bar("Requests", len(traffic.requests)) as advance:
                return summarise(await send_all(client, traffic, advance))

    with explained(BenchError):
        summary = asyncio.run(run())
    print(summary.model_dump_json(indent=2) if as_json else _as_text(summary))
    raise Exit(summary.failed == summary.requests)


def _from_mix(name: str, requests: int | None, seed: int) -> "Workload":
    from setpoint_tuner.mixes import MIXES

    return MIXES[name].draw(requests or _SYNTHETIC_REQUESTS, seed=seed)


def _from_trace(path: Path, time_unit: str | None, requests: int | None) -> "Workload":
    from setpoint_tuner.traces import TraceError, read_trace
    from setpoint_tuner.workload import Workload

    with explained(TraceError):
        trace = read_trace(path, time_unit)
    for note in [*trace.notes, *([f"Skipped {trace.describe_skipped()}."] if trace.skipped else [])]:
        print(note, file=sys.stderr)
    return Workload(trace.requests[:requests])


def _as_text(summary: "Summary") -> str:
    from setpoint_tuner.slo import format_seconds

    kinds = ", ".join(f"{count} {kind}" for kind, count in summary.failures.items())
    failed = f"{summary.failed} failed ({kinds})" if kinds else "none failed"
    lines = [
        f"{summary.requests} requests in {summary.seconds:g} s; {failed}.",
        *([f"The first failure: {summary.first_failure!r}"] if kinds else []),
        f"{summary.output_tokens} output tokens, {summary.tokens_per_second:g} a second.",
        f"{'':18}{'p50':>9}{'p95':>9}{'p99':>9}",
    ]
    missing = "lost" if kinds else "-"
    for name, row in summary.percentiles.items():
        lines.append(
            f"{name:18}" + "".join(f"{missing if v is None else format_seconds(v):>9}" for v in row.values())
        )
    return "\n".join(lines)
