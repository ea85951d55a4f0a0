"""The few calls that we make to the API server, on plain dicts."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

from kubernetes.aio import client, config

from setpoint_operator.kube.objects import Object

_TIMEOUT_SECONDS = 15


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NoClusterError(Exception):
    pass


def path_of(api_version: str, kind: str, namespace: str, name: str = "") -> str:
    """For kinds whose plural just adds an s, as all of ours do."""
    root = "/api" if api_version == "v1" else "/apis"
    parts = [
        root,
        api_version,
        "namespaces",
        quote(namespace, safe=""),
        f"{kind.lower()}s",
        quote(name, safe=""),
    ]
    return "/".join(filter(None, parts))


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

    async def apply(self, obj: Object) -> None:
        query = {"fieldManager": "setpoint", "force": "true"}
        await self._call("PATCH", path_to(obj), query, obj, "application/apply-patch+yaml")

    async def create(self, path: str, obj: Object) -> None:
        await self._call("POST", path, {}, obj)

    async def replace_status(self, path: str, uid: str, status: Object) -> None:
        """The uid is tested, so that a namesake made since doesn't inherit this status."""
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        await self._call(
            "PATCH", f"{path}/status", {"fieldManager": "setpoint"}, patch, "application/json-patch+json"
        )

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Any = None,
        content_type: str = "application/json",
    ) -> Object:
        request = await self._connection.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type, "Accept": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        reply = await self._connection.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        content = await reply.read()
        answer: Object = json.loads(content) if content.startswith(b"{") else {}
        if reply.status >= 400:
            raise ApiError(reply.status, answer.get("message", f"HTTP {reply.status}"))
        return answer


@asynccontextmanager
async def connect() -> AsyncIterator[Api]:
    try:
        config.load_incluster_config()
    except config.ConfigException:
        try:
            await config.load_kube_config()
        except Exception as error:  # a damaged kubeconfig raises whatever parsing it raised
            cause = " ".join(str(error).split())
            raise NoClusterError(f"no cluster is configured ({cause}); check KUBECONFIG") from None
    async with client.ApiClient() as connection:
        yield Api(connection)
