"""Stands in for the control loop's HTTP session. What passes is still JSON, as on the wire."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import aiohttp
from pydantic_core import to_json

Server = Callable[[str, str, Mapping[str, Any], Any, Mapping[str, str]], Awaitable[tuple[int, object]]]


@dataclass
class _Reply:
    status: int
    content: bytes

    async def read(self) -> bytes:
        return self.content

    async def json(self, **_: object) -> Any:
        return json.loads(self.content)

    def raise_for_status(self) -> None:
        if self.status >= 400:
            raise aiohttp.ClientError(self.status)


class Network:
    def __init__(self, find: Callable[[str], Server | None]) -> None:
        """`find` gives what listens at a base URL."""
        self._find = find

    @asynccontextmanager
    async def request(self, method: str, url: str, **options: Any) -> AsyncIterator[_Reply]:
        host, _, path = url.removeprefix("http://").partition("/")
        if not (server := self._find(f"http://{host}")):
            raise aiohttp.ClientConnectionError(url)
        query, headers = (options.get(name) or {} for name in ("params", "headers"))
        status, content = await server(method, f"/{path}", query, options.get("json"), headers)
        yield _Reply(status, to_json(content))

    get = partialmethod(request, "GET")
    patch = partialmethod(request, "PATCH")
    put = partialmethod(request, "PUT")
    post = partialmethod(request, "POST")
