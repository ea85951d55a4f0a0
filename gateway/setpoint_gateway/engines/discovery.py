"""Keeps the config current from its file, and the list of engines from there or by watching Pods."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from setpoint_gateway.config import CANARY_ANNOTATION, Canary, GatewayConfig, PodSelector, pod_url

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 120


class EnginePod(NamedTuple):
    url: str
    labels: Mapping[str, str]
    canary_percent: int | None


def among(pods: Sequence[EnginePod], labels: Mapping[str, str]) -> tuple[list[str], Canary | None]:
    """The stable engines that have these labels, and the canary's."""
    ours = [pod for pod in pods if labels.items() <= pod.labels.items()]
    canaries = {pod.url: pod.canary_percent for pod in ours if pod.canary_percent}
    canary = Canary(engines=list(canaries), percent=min(canaries.values())) if canaries else None
    return [pod.url for pod in ours if not pod.canary_percent], canary


class ConfigError(ValueError):
    pass


@lru_cache(1)  # the file is read twice a second, and seldom changes
def _parse_config(text: str) -> GatewayConfig:
    return GatewayConfig.model_validate_json(text, extra="forbid")


def read_config(path: Path) -> GatewayConfig:
    try:
        return _parse_config(path.read_text("utf-8-sig", errors="replace"))
    except OSError as error:
        raise ConfigError(f"--config {path}: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(
            ": ".join(map(str, [f"--config {path}", *problem["loc"], problem["msg"]]))
        ) from None


async def follow_file(path: Path, config: GatewayConfig, tell: Callable[[GatewayConfig], None]) -> None:
    """Tells of each change from `config` on."""
    complaint = None
    while True:
        try:
            if (latest := read_config(path)) is not config and latest != config:
                tell(config := latest)
            complaint = None
        except ConfigError as error:
            if complaint != str(error):
                logger.warning("Keeping the last good config: %s", error)
            complaint = str(error)
        await asyncio.sleep(0.5)


async def follow_pods(selector: PodSelector, tell: Callable[[Sequence[EnginePod]], None]) -> None:
    """While the API server is away, the last list stands. Each new watch starts from a fresh list."""
    from kubernetes.aio import client, config  # slow to import, and not needed without a cluster

    try:
        config.load_incluster_config()
    except config.ConfigException:
        await config.load_kube_config()
    async with client.ApiClient() as connection:
        while True:
            try:
                async for pods in _watch(client.CoreV1Api(connection), selector):
                    tell([engine for pod in pods if (engine := _as_engine(pod, selector.port))])
            except Exception as error:  # whatever broke the watch, serving goes on
                logger.warning("Watching engine pods failed, and will be retried: %r", error)
            await asyncio.sleep(1)


async def _watch(api: Any, selector: PodSelector) -> AsyncIterator[Collection[dict[str, Any]]]:
    labels = ",".join(f"{key}={value}" for key, value in selector.labels.items())

    async def request(**options: object) -> Any:
        reply = await api.list_namespaced_pod_without_preload_content(
            selector.namespace, label_selector=labels, _request_timeout=_WATCH_SECONDS + 10.0, **options
        )
        reply.raise_for_status()
        return reply

    listing = await (await request()).json()
    pods = {pod["metadata"]["uid"]: _slim(pod) for pod in listing["items"]}
    yield pods.values()
    version = listing["metadata"]["resourceVersion"]
    async with await request(watch=True, resource_version=version, timeout_seconds=_WATCH_SECONDS) as events:
        async for line in events.content:
            event = json.loads(line)
            if event["type"] == "ERROR":
                return
            pods[event["object"]["metadata"]["uid"]] = _slim(event["object"])
            if event["type"] == "DELETED":
                del pods[event["object"]["metadata"]["uid"]]
            yield pods.values()


def _slim(pod: dict[str, Any]) -> dict[str, Any]:
    return {"metadata": pod["metadata"] | {"managedFields": None}, "status": pod.get("status", {})}


def _as_engine(pod: dict[str, Any], port: int) -> EnginePod | None:
    metadata, status = pod["metadata"], pod["status"]
    if status.get("phase") != "Running" or "deletionTimestamp" in metadata or not status.get("podIP"):
        return None
    percent = metadata.get("annotations", {}).get(CANARY_ANNOTATION, "")
    share = min(int(percent), 100) if percent.isdecimal() else None
    return EnginePod(pod_url(status["podIP"], port), metadata.get("labels", {}), share)
