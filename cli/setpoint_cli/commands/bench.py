"""`setpoint bench`."""

import asyncio
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from setpoint_cli.options.traffic import Minutes, TimeUnit, base_url
from setpoint_cli.support import CommandError, explained
from setpoint_cli.views.bench import run_as_text, summary_as_text, sweep_as_text
from setpoint_cli.views.progress import progress_bar
from setpoint_tuner.load import USUAL_MINUTES

if TYPE_CHECKING:
    from setpoint_tuner.load.client import Client
    from setpoint_tuner.load.run import Summary
    from setpoint_tuner.slo import Slo
    from setpoint_tuner.workload import Workload

_SYNTHETIC_REQUESTS, _SWEPT_REQUESTS = 64, 50_000
Traffic = Callable[[int | None], "Workload"]  # its first so many requests, or the usual number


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
    latency: Annotated[
        str | None, Option(metavar="DURATION", help="A target, from arrival to the last token, such as 8s.")
    ] = None,
    time_to_first_token: Annotated[
        str | None, Option(metavar="DURATION", help="A target, from arrival to the first token.")
    ] = None,
    inter_token_latency: Annotated[
        str | None, Option(metavar="DURATION", help="A target, between two tokens, such as 150ms.")
    ] = None,
    percentile: Annotated[
        float | None, Option(help="The share that must meet each target.", show_default="95")
    ] = None,
    sweep: Annotated[
        bool, Option("--sweep", help="Find the highest rate at which the targets hold, starting from --rate.")
    ] = False,
    minutes: Minutes = USUAL_MINUTES,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Send a synthetic mix or a trace to a server.

    By default, a mix is sent all at once. With a target, the exit code is 1 if it is missed.

    \b
    Examples:
      setpoint bench http://127.0.0.1:8000 --workload chat --rate 0.5
      setpoint bench http://127.0.0.1:8000 --workload judge --concurrency 8
      setpoint bench http://127.0.0.1:8000 --trace requests.csv --requests 500
      setpoint bench http://127.0.0.1:8000 --rate 0.5 --latency 8s
      setpoint bench http://127.0.0.1:8000 --sweep --time-to-first-token 2s
    """
    from setpoint_tuner.load.client import BenchError, Client
    from setpoint_tuner.load.run import Summary, open_session
    from setpoint_tuner.load.sweep import Run, Sweep
    from setpoint_tuner.load.sweep import sweep as find_capacity

    if (workload and trace) or (rate is not None and concurrency):
        raise CommandError(
            "give only one of --workload and --trace, and only one of --rate and --concurrency"
        )
    if rate is not None and not 0 < rate < math.inf:
        raise CommandError(f"--rate must be a number above 0, not {rate}")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise CommandError("--api-key must be printable ASCII")
    slo = _slo(
        latency=latency,
        time_to_first_token=time_to_first_token,
        inter_token_latency=inter_token_latency,
        percentile=percentile,
    )
    if (sweep or percentile is not None) and not slo:
        raise CommandError(
            "--sweep and --percentile need --latency, --time-to-first-token or --inter-token-latency"
        )
    if sweep and concurrency:
        raise CommandError("--sweep tries open-loop rates, so it takes no --concurrency")
    url = base_url(url)
    first = _from_trace(trace, time_unit) if trace else _from_mix(workload or "chat", seed)

    def tell(run: Run) -> None:
        print(run_as_text(run), file=sys.stderr)

    async def run() -> Summary | Sweep:
        async with open_session(api_key, timeout) as session:
            client = await Client(session, url, model, prompts).adapted()
            if not client.fixes_length:
                print("The server refuses ignore_eos, so answers may end early.", file=sys.stderr)
            if sweep and slo:
                traffic = first(_SWEPT_REQUESTS).without_lulls()
                return await find_capacity(
                    client, traffic, slo, 60 * minutes, start=rate, requests=requests, on_run=tell
                )
            traffic = first(requests)
            all_at_once = 1 if workload == "single" else len(traffic.requests)
            clients = concurrency or (None if trace or rate else all_at_once)
            return await _send(
                client, replace(traffic.at_rate(rate) if rate else traffic, clients=clients), slo
            )

    with explained(BenchError):
        found = asyncio.run(run())
    if isinstance(found, Summary):
        text = summary_as_text(found)
        has_passed = found.slo.met if found.slo else found.failed < found.requests
    else:
        text, has_passed = sweep_as_text(found), found.requests_per_second > 0
    print(found.model_dump_json(indent=2) if as_json else text)
    raise Exit(not has_passed)


async def _send(client: "Client", traffic: "Workload", slo: "Slo | None") -> "Summary":
    from setpoint_tuner.load.run import send_all, summarise

    with progress_bar("Requests", len(traffic.requests)) as advance:
        return summarise(await send_all(client, traffic, advance), slo)


def _slo(**flags: str | float | None) -> "Slo | None":
    """By the rules of a manifest's `slo`."""
    from pydantic import ValidationError
    from pydantic.alias_generators import to_camel

    from setpoint_operator.spec import SloSpec

    for name, value in flags.items():
        try:
            SloSpec.model_validate({to_camel(name): value})
        except ValidationError as error:
            rule = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "must")
            raise CommandError(f"--{name.replace('_', '-')} {rule}, not {value!r}") from None
    slo = SloSpec.model_validate({to_camel(name): value for name, value in flags.items()}).as_slo()
    return slo if slo.targets else None


def _from_mix(name: str, seed: int) -> Traffic:
    from setpoint_tuner.mixes import MIXES

    return lambda count: MIXES[name].draw(count or _SYNTHETIC_REQUESTS, seed=seed)


def _from_trace(path: Path, time_unit: str | None) -> Traffic:
    from setpoint_tuner.traces import TraceError, read_trace
    from setpoint_tuner.workload import Workload

    with explained(TraceError):
        trace = read_trace(path, time_unit)
    for note in [*trace.cautions, *([f"Skipped {trace.describe_skipped()}."] if trace.skipped else [])]:
        print(note, file=sys.stderr)
    return lambda count: Workload(trace.requests[:count])
