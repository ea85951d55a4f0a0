"""The few calls that we make to the API server, through its dynamic client, on plain dicts."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import quote

import aiohttp
from kubernetes.aio import client, config
from kubernetes.aio.dynamic import DynamicClient
from kubernetes.aio.dynamic.exceptions import DynamicApiError

from setpoint_operator.kube.objects.common import Object

logger = logging.getLogger(__name__)

MANAGER = "setpoint"
_TIMEOUT_SECONDS, _RETRY_SECONDS, _PAGE = 15, 2, 50
CONTEXT_VARIABLE = "SETPOINT_KUBE_CONTEXT"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NoClusterError(Exception):
    pass


def plural_of(kind: str) -> str:
    return (re.sub("(?<=[^aeiou])y$", "ie", re.sub("s$", "se", kind)) + "s").lower()


def path_of(api_version: str, kind: str, namespace: str | None, name: str = "") -> str:
    """With no namespace, the collection across all of them."""
    root = "/api" if api_version == "v1" else "/apis"
    scope = ["namespaces", quote(namespace, safe="")] if namespace else []
    return "/".join(filter(None, [root, api_version, *scope, plural_of(kind), quote(name, safe="")]))


def path_to(obj: Object) -> str:
    return path_of(obj["apiVersion"], obj["kind"], obj["metadata"]["namespace"], obj["metadata"]["name"])


class Api:
    def __init__(self, connection: client.ApiClient) -> None:
        self.connection = connection
        self._client = DynamicClient(connection)

    async def serves(self, group: str) -> bool:
        """Asks until it has an answer, since a guess would shape every pod."""
        while True:
            try:
                return await self.get(f"/apis/{group}") is not None
            except (ApiError, OSError, aiohttp.ClientError) as error:
                logger.warning("The API server can't be asked for its groups: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def get(
        self, path: str, label_selector: str | None = None, fields: str | None = None
    ) -> Object | None:
        try:
            return await self._call("GET", path, label_selector=label_selector, field_selector=fields)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def each(self, path: str, label_selector: str | None) -> AsyncIterator[Object]:
        """Listed in pages, so that a long list is never in memory twice."""
        token: str | None = ""
        while token is not None:
            page = await self._call(
                "GET", path, label_selector=label_selector, limit=_PAGE, _continue=token or None
            )
            for obj in page["items"]:
                yield obj
            token = page["metadata"].get("continue") or None

    async def apply(self, obj: Object) -> Object:
        return await self._patch("apply-patch+yaml", path_to(obj), obj, force_conflicts="true")

    async def apply_new(self, obj: Object) -> Object:
        """Refused if the name is in use: no object has this version, and a new one is given its own."""
        return await self.apply(obj | {"metadata": obj["metadata"] | {"resourceVersion": "1"}})

    async def delete(self, path: str, uid: str) -> None:
        """Only that object, and not a namesake made since. One that has gone already is no error."""
        try:
            await self._call(
                "DELETE", path, {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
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
        return await self._call("GET", proxy, query_params=list(query.items()), header_params=dict(headers))

    async def create(self, path: str, obj: Object) -> None:
        await self._call("POST", path, obj)

    async def merge(self, path: str, changes: Object) -> None:
        """With metadata.resourceVersion among the changes, it is refused if the object has moved on."""
        await self._patch("merge-patch+json", path, changes)

    async def replace_status(self, path: str, uid: str, status: Object) -> None:
        """The uid is tested, so that a namesake made since doesn't inherit this status."""
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        await self._patch("json-patch+json", f"{path}/status", patch)

    async def _patch(self, kind: str, path: str, body: object, **options: object) -> Object:
        options |= {"content_type": f"application/{kind}", "field_manager": MANAGER}
        return await self._call("PATCH", path, body, **options)

    async def _call(self, method: str, path: str, body: object = None, **options: object) -> Object:
        options |= {"serializer": lambda _, answer: answer, "_request_timeout": _TIMEOUT_SECONDS}
        try:
            answer: Object = await self._client.request(method, path, body, **options)
        except DynamicApiError as error:  # its own text has the headers and a traceback
            raise ApiError(error.status or 0, error.summary()) from None
        return answer


def _load_from_the_pod(settings: client.Configuration) -> bool:
    try:
        config.load_incluster_config(client_configuration=settings)
    except config.ConfigException:
        return False
    return True


@asynccontextmanager
async def connect() -> AsyncIterator[Api]:
    settings = client.Configuration()
    if (context := os.environ.get(CONTEXT_VARIABLE)) or not _load_from_the_pod(settings):
        try:
            await config.load_kube_config(context=context or None, client_configuration=settings)
        except Exception as error:  # a damaged kubeconfig raises whatever parsing it raised
            cause = " ".join(str(error).split())
            raise NoClusterError(f"no cluster is configured ({cause}); check KUBECONFIG") from None
    settings.connection_pool_maxsize = 0  # a burst of new resources must not starve the writes of status
    async with client.ApiClient(settings) as connection:
        yield Api(connection)
