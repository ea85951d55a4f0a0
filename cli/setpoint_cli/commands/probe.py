"""`setpoint probe`."""

import asyncio
import secrets
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from setpoint_cli.clients.resources import (
    KubeContext,
    Name,
    Namespace,
    Readings,
    Resource,
    StateDir,
    annotate,
    every_second,
    load_resource,
)
from setpoint_cli.options.traffic import Minutes
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError
from setpoint_cli.termination import exit_on_sigterm
from setpoint_tuner.load import USUAL_MINUTES

if TYPE_CHECKING:
    from setpoint_tuner.probing.state import ProbeState

_SILENCE_SECONDS = 90  # several of the operator's heartbeats


def probe(
    name: Name = None,
    state_dir: StateDir = DEFAULT_STATE_DIR,
    namespace: Namespace = None,
    _context: KubeContext = None,
    minutes: Minutes = USUAL_MINUTES,
    as_json: Annotated[bool, Option("--json", help="Print the measurement as JSON.")] = False,
) -> None:
    """Measure capacity at the SLO, and rank the alternatives by cost.

    It load-tests one replica with a copy of recent traffic, and gives it back as soon as users need it.
    Exits with 1 if the probe is refused or cut short. Ctrl-C ends the probe.

    \b
    Examples:
      setpoint probe
      setpoint probe chat -n default --minutes 20 --json
    """
    from setpoint_cli.views.measurement import measurement_view
    from setpoint_cli.views.status import plain_console
    from setpoint_operator.control.probing.wishes import MINUTES_ANNOTATION, REQUEST_ANNOTATION
    from setpoint_operator.spec.names import TUNER_KIND
    from setpoint_tuner.probing.state import Ending

    exit_on_sigterm()
    resource, request = load_resource(name, state_dir, namespace), secrets.token_hex(6)
    name = str(resource["metadata"]["name"])
    if resource["kind"] == TUNER_KIND:
        raise CommandError(f"{name} is an {TUNER_KIND}, and its router can't be told to spare a replica")
    _probes_of(resource, request)
    asking = {REQUEST_ANNOTATION: request, MINUTES_ANNOTATION: str(minutes)}
    try:
        annotate(name, state_dir, namespace, asking)
        probes = asyncio.run(_outcome(every_second(name, state_dir, namespace), request))
    finally:
        with suppress(CommandError):  # a request that has been answered does nothing more
            annotations = load_resource(name, state_dir, namespace)["metadata"].get("annotations", {})
            if annotations.get(REQUEST_ANNOTATION) == request:
                annotate(name, state_dir, namespace, dict.fromkeys(asking))
    assert probes.last
    if probes.last.result is not Ending.MEASURED or not probes.measurement:
        print(probes.last.message, file=sys.stderr)
        raise Exit(1)
    if as_json:
        print(probes.measurement.model_dump_json(exclude_none=True, indent=2))
    else:
        plain_console().print(measurement_view(probes.measurement))


async def _outcome(readings: Readings, request: str) -> "ProbeState":
    said, last_sign, heard_at = None, None, time.monotonic()
    async for resource, problem in readings:
        probes = _probes_of(resource, request)
        if probes.last and probes.last.request == request:
            return probes
        is_ours = probes.waiting_since or (probes.running and probes.running.request == request)
        if is_ours and probes.message != said:
            print(said := probes.message, file=sys.stderr)
        if (sign := probes.running if probes.answered == request else probes.waiting_since) != last_sign:
            last_sign, heard_at = sign, time.monotonic()
        if time.monotonic() > heard_at + _SILENCE_SECONDS:
            raise CommandError(
                problem
                or f"the operator hasn't answered for {_SILENCE_SECONDS} s, so nothing was measured. "
                "Is it running, and of this release?"
            )
    raise AssertionError("the readings have no end")


def _probes_of(resource: Resource, request: str) -> "ProbeState":
    """Raises where the request can't be answered."""
    from setpoint_operator.status import Status
    from setpoint_operator.status.salvage import salvaged
    from setpoint_tuner.probing.state import ProbeState

    status, _ = salvaged(Status, resource.get("status", {}))
    probes, ready = (status.tuning and status.tuning.probes) or ProbeState(), status.condition("Ready")
    if (
        ready
        and probes.answered != request
        and (ready.reason == "Stopped" or resource["spec"].get("suspend"))
    ):
        raise CommandError(f"no probe can run: {ready.message}")
    return probes
