"""Reaches the admin routes of gateways: under `setpoint up`, or given a namespace, on a cluster."""

import json
from base64 import b64decode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from setpoint_cli.support import CommandError, explained
from setpoint_engine.core.wire import GATEWAY_HEADER, bearer
from setpoint_gateway.config import GatewayConfig, pod_url
from setpoint_operator.kube.client.api import Api, ApiError, NoClusterError, connect, path_of
from setpoint_operator.kube.objects.common import COMPONENT_LABEL, DEPLOYMENT_LABEL, GATEWAY, PORT, Object
from setpoint_operator.kube.sync import pods
from setpoint_operator.local.gateway import CONFIG_FILE, STATUS_FILE, TOKEN_FILE
from setpoint_operator.local.store import StateError, Store

_TIMEOUT = aiohttp.ClientTimeout(total=15)
UNREACHABLE = (aiohttp.ClientError, TimeoutError, ApiError, ValueError)


@dataclass(frozen=True)
class Gateway:
    name: str
    owner: str  # the same for all the pods of one gateway
    deployment: str | None  # None for an LLMGateway
    get: Callable[[str, Mapping[str, str]], Awaitable[Any]]  # given a path and a query


@asynccontextmanager
async def gateways(state_dir: Path, namespace: str | None) -> AsyncIterator[list[Gateway]]:
    async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
        if not namespace:
            with explained(StateError, OSError):
                found = _local_gateways(session, state_dir)
            if not found:
                raise CommandError(
                    f"`setpoint up` isn't running from --state-dir {state_dir}; "
                    "for a cluster, give --namespace"
                )
            yield found
            return
        with explained(NoClusterError):
            async with connect() as api:
                try:
                    found = await _gateway_pods(api, session, namespace)
                except UNREACHABLE as error:
                    raise CommandError(
                        f"the cluster doesn't give its gateways: {str(error) or 'timed out'}"
                    ) from None
                if not found:
                    raise CommandError(f"namespace {namespace!r} has no gateway that is running")
                yield found


def _local_gateways(session: aiohttp.ClientSession, folder: Path) -> list[Gateway]:
    store, found = Store(folder), []
    for config in sorted(folder.glob(f"*/{CONFIG_FILE}")):
        if not store.is_running(name := config.parent.name):
            continue
        if is_shared := GatewayConfig.model_validate_json(config.read_bytes()).pools is not None:
            url = json.loads(config.with_name(STATUS_FILE).read_bytes())["status"].get("url")
        else:
            url = saved.status.url if (saved := store.load(name)) else None
        if url:
            get = partial(_get, session, url, config.with_name(TOKEN_FILE).read_text())
            found.append(Gateway(name, name, None if is_shared else name, get))
    return found


async def _gateway_pods(api: Api, session: aiohttp.ClientSession, namespace: str) -> list[Gateway]:
    found, selector = [], f"{DEPLOYMENT_LABEL},{COMPONENT_LABEL}={GATEWAY}"
    listing = await api.get(path_of("v1", "Pod", namespace), selector)
    for pod in (listing or {}).get("items", ()):
        label = pod["metadata"]["labels"][DEPLOYMENT_LABEL]
        name = label.removeprefix(f"{GATEWAY}.")
        if not (pods.belongs_to(pod, f"{name}-{GATEWAY}") and pod["status"].get("podIP")):
            continue
        reference = pod["spec"]["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]
        if secret := await api.get(path_of("v1", "Secret", namespace, reference["name"])):
            get = partial(
                get_from_pod, api, session, pod, b64decode(secret["data"][reference["key"]]).decode()
            )
            found.append(Gateway(pod["metadata"]["name"], name, name if name == label else None, get))
    return found


async def get_from_pod(
    api: Api,
    session: aiohttp.ClientSession,
    pod: Object,
    token: str,
    path: str,
    query: Mapping[str, str],
    port: int = PORT,
) -> Any:
    """Where the API server won't or can't proxy, we may be on the pods' own network."""
    try:
        return await api.through_proxy(pod, port, path, {GATEWAY_HEADER: token}, **query)
    except ApiError as refusal:
        try:
            return await _get(session, pod_url(pod["status"]["podIP"], port), token, path, query)
        except UNREACHABLE:
            raise refusal from None


async def _get(
    session: aiohttp.ClientSession, url: str, token: str, path: str, query: Mapping[str, str]
) -> Any:
    headers = bearer(token)
    async with session.get(url + path, params=query, headers=headers, allow_redirects=False) as reply:
        reply.raise_for_status()
        return await reply.json()
