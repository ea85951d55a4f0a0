"""`setpoint status`."""

import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from setpoint_cli.clients.resources import (
    KubeContext,
    Name,
    Namespace,
    Readings,
    Resource,
    StateDir,
    every_second,
    in_all_namespaces,
    load_gateway,
    load_resource,
)
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError


def status(
    name: Name = None,
    state_dir: StateDir = DEFAULT_STATE_DIR,
    namespace: Namespace = None,
    _context: KubeContext = None,
    everywhere: Annotated[
        bool, Option("--all-namespaces", "-A", help="A line for each deployment and tuner in the cluster.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the resource with its status.")] = False,
    watch: Annotated[
        bool, Option("--watch", "-w", help="A live view, until Ctrl-C. With --json, a line a change.")
    ] = False,
) -> None:
    """Show the SLO, the knobs, and the reasons for them.

    \b
    Examples:
      setpoint status --watch
      setpoint status chat -n default
      setpoint status -A --context production
      setpoint status --json
    """
    if everywhere:
        if name or watch:
            raise CommandError("with -A, give no name and no --watch")
        _show_everything(as_json=as_json)
        return
    if not watch:
        _show_once(name, state_dir, namespace, as_json=as_json)
        return
    from setpoint_cli.views.live_status import show_live
    from setpoint_cli.views.status import show

    readings = every_second(name, state_dir, namespace)
    with suppress(KeyboardInterrupt):
        if as_json:
            asyncio.run(_on_change(readings, lambda resource: print(json.dumps(resource), flush=True)))
        elif sys.stdout.isatty():
            asyncio.run(show_live(readings))
        else:
            asyncio.run(_on_change(readings, lambda resource: show(resource, "")))


def _show_everything(*, as_json: bool) -> None:
    from setpoint_cli.views.overview import show_all

    resources = asyncio.run(in_all_namespaces())
    if as_json:
        print(json.dumps({"items": resources}, indent=2))
    else:
        show_all(resources)


def _show_once(name: str | None, state_dir: Path, namespace: str | None, *, as_json: bool) -> None:
    try:
        resource = load_resource(name, state_dir, namespace)
    except CommandError:
        if not (name and (gateway := load_gateway(name, state_dir, namespace))):
            raise
        print(json.dumps(gateway, indent=2) if as_json else _describe_gateway(gateway))
        return
    if as_json:
        print(json.dumps(resource, indent=2))
    else:
        from setpoint_cli.views.status import show

        show(resource)


def _describe_gateway(resource: Resource) -> str:
    status = resource.get("status", {})
    rows = [("Name", resource["metadata"]["name"]), ("URL", f"{status['url']}/v1" if "url" in status else "")]
    conditions = (
        each for each in status.get("conditions", ()) if each["type"] not in ("Reconciling", "Stalled")
    )
    rows += [(each["type"], f"{each['status']}. {each['message']}") for each in conditions]
    rows += [("Model", f"{model}, by {deployment}") for model, deployment in status.get("models", {}).items()]
    return "\n".join(f"{label:<14}{value}" for label, value in rows)


async def _on_change(readings: Readings, show: Callable[[Resource], None]) -> None:
    shown, said = None, None
    async for resource, problem in readings:
        if problem and problem != said:
            print(f"Still trying: {problem}", file=sys.stderr)
        if _content(resource) != shown:
            show(resource)
        shown, said = _content(resource), problem


def _content(resource: Resource) -> object:
    """Without transition times: the status of a killed `setpoint up` is stamped anew at each reading."""
    status = resource.get("status", {})
    conditions = [each | {"lastTransitionTime": None} for each in status.get("conditions", [])]
    return resource["spec"], status | {"conditions": conditions}
