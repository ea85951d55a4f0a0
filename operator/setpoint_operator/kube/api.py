"""The few calls that we make to the API server, on plain dicts."""

import json
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

from kubernetes.aio import client, config

from setpoint_operator.kube.objects import Object

MANAGER = "setpoint"
WATCH_SECONDS = 60
_TIMEOUT_SECONDS = 15
_PAGE = "100"
_JSON = "application/json"
_METADATA_ONLY = f"{_JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def is_out_of_reach(error: Exception, namespace: str | None) -> bool:
    """A listed namespace that is deleted takes our Role with it. That must not stop work in the others."""
    return namespace is not None and isinstance(error, ApiError) and error.status == 403


class NoClusterError(Exception):
    pass


def path_of(api_version: str, kind: str, namespace: str | None, name: str = "") -> str:
    """With no namespace, the collection across all of them."""
    root = "/api" if api_version == "v1" else "/apis"
    scope = ["namespaces", quote(namespace, safe="")] if namespace else []
    plural = re.sub("(?<=[^aeiou])y$", "ie", re.sub("s$", "se", kind)) + "s"
    return "/".join(filter(None, [root, api_version, *scope, plural.lower(), quote(name, safe="")]))


def path_to(obj: Object) -> str:
    return path_of(obj["apiVersion"], obj["kind"], obj["metadata"]["namespace"], obj["metadata"]["name"])


class Api:
    def __init__(self, connection: client.ApiClient) -> None:
        self._connection = connection

    async def get(self, path: str, **query: str) -> Object | None:
        try:
            return await self._call("GET", path, query)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(self, path: str, *, metadata_only: bool = False, **query: str) -> AsyncIterator[Object]:
        """A list in parts, so that a long one is never in memory twice."""
        query["limit"] = _PAGE
        while True:
            page = await self._call("GET", path, query, accept=_METADATA_ONLY if metadata_only else _JSON)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def watch(self, path: str, **query: str) -> AsyncIterator[Object]:
        """Ends within WATCH_SECONDS, or raises: a connection that has silently died is not waited on."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(WATCH_SECONDS)}
        reply = await self._send("GET", path, query, seconds=WATCH_SECONDS + _TIMEOUT_SECONDS)
        async with reply.response as stream:
            async for line in stream.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event

    async def apply(self, obj: Object) -> Object:
        query = {"fieldManager": MANAGER, "force": "true"}
        return await self._call("PATCH", path_to(obj), query, obj, "application/apply-patch+yaml")

    async def apply_new(self, obj: Object) -> Object:
        """Refused if the name is in use: no object has this version, and a new one is given its own."""
        return await self.apply(obj | {"metadata": obj["metadata"] | {"resourceVersion": "1"}})

    async def delete(self, path: str, uid: str) -> None:
        """Only that object, and not a namesake made since. One that has gone already is no error."""
        try:
            await self._call(
                "DELETE", path, {}, {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def through_proxy(
        self, pod: Object, port: int, path: str, headers: Mapping[str, str], **query: str
    ) -> Object:
        """A GET to a pod, from wherever the API server can be reached."""
        pods, name = path_of("v1", "Pod", pod["metadata"]["namespace"]), pod["metadata"]["name"]
        proxy = f"{pods}/{name}:{port}/proxy{path}"
        reply = await self._send("GET", proxy, query, headers={"Accept": _JSON, **headers})
        answer: Object = json.loads(await reply.read())
        return answer

    async def create(self, path: str, obj: Object) -> None:
        await self._call("POST", path, {}, obj)

    async def merge(self, path: str, changes: Object) -> None:
        """With metadata.resourceVersion among the changes, it is refused if the object has moved on."""
        await self._call("PATCH", path, {"fieldManager": MANAGER}, changes, "application/merge-patch+json")

    async def replace_status(self, path: str, uid: str, status: Object) -> None:
        """The uid is tested, so that a namesake made since doesn't inherit this status."""
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        await self._call(
            "PATCH", f"{path}/status", {"fieldManager": MANAGER}, patch, "application/json-patch+json"
        )

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Any = None,
        content_type: str = _JSON,
        accept: str = _JSON,
    ) -> Object:
        reply = await self._send(method, path, query, body, {"Content-Type": content_type, "Accept": accept})
        answer: Object = json.loads(await reply.read())
        return answer

    async def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Any = None,
        headers: dict[str, str] | None = None,
        seconds: float = _TIMEOUT_SECONDS,
    ) -> Any:
        request = await self._connection.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params=headers,
            body=body,
            auth_settings=["BearerToken"],
        )
        reply = await self._connection.call_api(*request, _request_timeout=seconds)
        if reply.status >= 400:
            content = await reply.read()
            answer = json.loads(content) if content.startswith(b"{") else {}
            raise ApiError(reply.status, answer.get("message", f"HTTP {reply.status}"))
        return reply


@asynccontextmanager
async def connect() -> AsyncIterator[Api]:
    settings = client.Configuration()
    try:
        config.load_incluster_config(client_configuration=settings)
    except config.ConfigException:
        try:
            await config.load_kube_config(client_configuration=settings)
        except Exception as error:  # a damaged kubeconfig raises whatever parsing it raised
            cause = " ".join(str(error).split())
            raise NoClusterError(f"no cluster is configured ({cause}); check KUBECONFIG") from None
    settings.connection_pool_maxsize = 0  # each watch holds a connection, and must not starve the writes
    async with client.ApiClient(settings) as connection:
        yield Api(connection)
