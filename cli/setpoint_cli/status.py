"""`setpoint status`."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError, explained


def status(
    name: Annotated[
        str | None, Argument(help="Which deployment. Locally, by default the one that runs.")
    ] = None,
    state_dir: Annotated[Path, Option(help="The folder that `setpoint up` was given.")] = DEFAULT_STATE_DIR,
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="Look in the current cluster instead.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the resource with its status.")] = False,
    watch: Annotated[
        bool, Option("--watch", "-w", help="Keep it up to date until Ctrl-C. With --json, a line a change.")
    ] = False,
) -> None:
    """Show what is served, how it meets its SLO, and the knobs with the reasons for them.

    Examples: setpoint status, or setpoint status chat -n default
    """
    resource = load_resource(name, state_dir, namespace)
    if as_json and not watch:
        print(json.dumps(resource, indent=2))
        return
    from setpoint_cli.status_view import show

    resources = _changes(resource, state_dir, namespace) if watch else [resource]
    with suppress(KeyboardInterrupt):
        if not as_json:
            show(resources, is_live=watch)
            return
        for each in resources:
            print(json.dumps(each), flush=True)


def load_resource(name: str | None, state_dir: Path, namespace: str | None) -> dict[str, Any]:
    """The resource with its status: from the cluster given a namespace, else from the state folder."""
    return asyncio.run(_from_cluster(name, namespace)) if namespace else _from_folder(name, state_dir)


def _changes(resource: dict[str, Any], state_dir: Path, namespace: str | None) -> Iterator[dict[str, Any]]:
    yield resource
    while True:
        time.sleep(1)
        last, resource = resource, load_resource(resource["metadata"]["name"], state_dir, namespace)
        if _content(resource) != _content(last):
            yield resource


def _content(resource: dict[str, Any]) -> object:
    """Without transition times: the status of a killed `setpoint up` is stamped anew at each reading."""
    status = resource.get("status", {})
    conditions = [each | {"lastTransitionTime": None} for each in status.get("conditions", [])]
    return resource["spec"], status | {"conditions": conditions}


def _from_folder(name: str | None, folder: Path) -> dict[str, Any]:
    from setpoint_operator.local.store import StateError, Store

    store = Store(folder)
    if not (names := store.names()):
        raise CommandError(
            f"nothing has run from --state-dir {folder}; for a cluster, give a name and --namespace"
        )
    with explained(StateError):
        saved = store.load(name or names[0]) if name in (None, *names) else None
    if saved is None:
        raise CommandError(f"{folder} has no deployment {name!r}; it has {', '.join(names)}")
    return (saved if store.is_running(saved.name) else saved.stopped()).as_resource()


async def _from_cluster(name: str | None, namespace: str) -> dict[str, Any]:
    from aiohttp import ClientError

    from setpoint_operator.kube.api import ApiError, NoClusterError, connect, path_of
    from setpoint_operator.spec import API_VERSION, KIND

    if not name:
        raise CommandError("with --namespace, give the deployment's name; `kubectl get llm` lists them")
    with explained(ApiError, NoClusterError, ClientError, TimeoutError):
        async with connect() as api:
            resource = await api.get(path_of(API_VERSION, KIND, namespace, name))
    if resource is None:
        raise CommandError(f"namespace {namespace!r} has no {KIND} {name!r}")
    return resource
