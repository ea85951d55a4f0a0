"""Reads or annotates a deployment: in the cluster given a namespace, else in the state folder."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from setpoint_cli.support import CommandError, explained

if TYPE_CHECKING:
    from setpoint_operator.kube.client.api import Api

Resource = dict[str, Any]
Reader = Callable[[str | None], Awaitable[Resource]]
Readings = AsyncIterator[tuple[Resource, str | None]]

Name = Annotated[
    str | None,
    Argument(help="Which deployment. By default the one that runs here, or the namespace's only one."),
]
StateDir = Annotated[Path, Option(help="The folder that `setpoint up` was given.")]
Namespace = Annotated[str | None, Option("--namespace", "-n", help="Look in the current cluster instead.")]
KubeContext = Annotated[str | None, Option("--context", help="Look in this cluster of your kubeconfig.")]


def load_resource(name: str | None, state_dir: Path, namespace: str | None) -> Resource:
    async def load() -> Resource:
        async with reader(state_dir, namespace) as read:
            return await read(name)

    return asyncio.run(load())


@asynccontextmanager
async def reader(state_dir: Path, namespace: str | None) -> AsyncIterator[Reader]:
    """It keeps one connection, since making one may run the kubeconfig's login command."""
    if not namespace:
        yield lambda name: asyncio.to_thread(_from_folder, name, state_dir)
        return
    from setpoint_operator.kube.client.api import NoClusterError, connect

    with explained(NoClusterError):
        async with connect() as api:
            yield lambda name: _from_cluster(api, name, namespace)


async def every_second(name: str | None, state_dir: Path, namespace: str | None) -> Readings:
    """The last good reading, and why there is no newer one. Only the first must succeed."""
    resource = None
    while True:
        try:
            async with reader(state_dir, namespace) as read:  # anew after a failure: a token may have expired
                while True:
                    resource = await read(resource["metadata"]["name"] if resource else name)
                    yield resource, None
                    await asyncio.sleep(1)
        except CommandError as error:
            if not resource:
                raise
            yield resource, str(error)
        await asyncio.sleep(2)


def annotate(
    name: str, state_dir: Path, namespace: str | None, annotations: Mapping[str, str | None]
) -> None:
    """None removes one."""
    from aiohttp import ClientError

    from setpoint_operator.kube.client.api import ApiError, NoClusterError, connect, path_of
    from setpoint_operator.local.store import Store
    from setpoint_operator.spec.names import API_VERSION, KIND

    async def in_the_cluster() -> None:
        async with connect() as api:
            await api.merge(
                path_of(API_VERSION, KIND, namespace, name), {"metadata": {"annotations": annotations}}
            )

    with explained(ApiError, ClientError, NoClusterError, OSError):
        if namespace:
            asyncio.run(in_the_cluster())
        else:
            Store(state_dir).annotate(name, annotations)


def _from_folder(name: str | None, folder: Path) -> Resource:
    from setpoint_operator.local.store import StateError, Store

    store = Store(folder)
    if not (names := store.names()):
        raise CommandError(f"nothing has run from --state-dir {folder}; for a cluster, give --namespace")
    with explained(StateError):
        saved = store.load(name or names[0]) if name in (None, *names) else None
    if saved is None:
        raise CommandError(f"{folder} has no deployment {name!r}; it has {', '.join(names)}")
    resource = (saved if store.is_running(saved.name) else saved.stopped()).as_resource()
    if annotations := store.annotations(saved.name):
        resource["metadata"]["annotations"] = annotations
    return resource


def load_gateway(name: str, state_dir: Path, namespace: str | None) -> Resource | None:
    """An LLMGateway, if one has this name."""
    from setpoint_operator.kube.client.api import connect, path_of
    from setpoint_operator.local.gateway import STATUS_FILE, gateway_folder
    from setpoint_operator.local.store import Store
    from setpoint_operator.spec.names import API_VERSION, GATEWAY_KIND

    async def load() -> Resource | None:
        if namespace:
            async with connect() as api:
                return await api.get(path_of(API_VERSION, GATEWAY_KIND, namespace, name))
        folder = gateway_folder(state_dir, name)
        return (
            json.loads((folder / STATUS_FILE).read_bytes())
            if Store(state_dir).is_running(folder.name)
            else None
        )

    with suppress(Exception):  # its caller has a better error: the one from looking for a deployment
        return asyncio.run(load())
    return None


async def in_all_namespaces() -> list[Resource]:
    from aiohttp import ClientError

    from setpoint_operator.kube.client.api import ApiError, NoClusterError, connect, path_of
    from setpoint_operator.spec.names import API_VERSION, KIND, TUNER_KIND

    try:
        with explained(NoClusterError, ApiError):
            async with connect() as api:
                lists = [await api.get(path_of(API_VERSION, kind, None)) for kind in (KIND, TUNER_KIND)]
    except (ClientError, TimeoutError) as error:
        raise CommandError(f"the cluster doesn't answer: {str(error) or 'timed out'}") from None
    if not (found := [item for each in lists if each for item in each["items"]]):
        raise CommandError(f"the cluster has no {KIND}, and no {TUNER_KIND}")
    return sorted(found, key=lambda each: (each["metadata"]["namespace"], each["metadata"]["name"]))


async def _from_cluster(api: "Api", name: str | None, namespace: str) -> Resource:
    from aiohttp import ClientError

    from setpoint_operator.kube.client.api import ApiError, path_of
    from setpoint_operator.spec.names import API_VERSION, KIND, TUNER_KIND

    async def of_kind(kind: str) -> list[Resource]:
        found = await api.get(path_of(API_VERSION, kind, namespace, name or ""))
        return [] if found is None else [found] if name else found["items"]

    try:
        with explained(ApiError):
            resources = await of_kind(KIND)
        if not (name and resources):
            with suppress(ApiError):  # a user may be allowed only deployments
                resources += await of_kind(TUNER_KIND)
    except (ClientError, TimeoutError) as error:
        raise CommandError(f"the cluster doesn't answer: {str(error) or 'timed out'}") from None
    if not resources:
        raise CommandError(
            f"namespace {namespace!r} has no {KIND}{f' {name!r}' if name else ''}, and no {TUNER_KIND}"
        )
    if len(resources) > 1:
        names = ", ".join(each["metadata"]["name"] for each in resources[:20])
        raise CommandError(f"namespace {namespace!r} has {len(resources)}; name one, such as {names}")
    return resources[0]
