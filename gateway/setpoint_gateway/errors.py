"""The gateway's own errors, in OpenAI's shape."""

import json
import math

from aiohttp import web


class RefusalError(Exception):
    """The gateway answers this request itself."""

    def __init__(self, status: int, message: str, *, code: str | None = None, retry_after: float = 1) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self._retry_after = retry_after

    def response(self) -> web.Response:
        response = error_response(self.status, str(self), self.code)
        if self.status in (429, 503):
            response.headers["Retry-After"] = str(max(1, math.ceil(self._retry_after)))
        return response


def error_body(status: int, message: str, code: str | None = None) -> bytes:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}}).encode()


def error_response(status: int, message: str, code: str | None = None) -> web.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return web.Response(
        status=status,
        body=error_body(status, message, code),
        content_type="application/json",
        headers=headers,
    )
