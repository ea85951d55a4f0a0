"""The gateway's own errors, in OpenAI's shape."""

import json

from aiohttp import web


def error_body(status: int, message: str) -> bytes:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return json.dumps({"error": {"message": message, "type": kind, "param": None, "code": None}}).encode()


def error_response(status: int, message: str) -> web.Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return web.Response(
        status=status, body=error_body(status, message), content_type="application/json", headers=headers
    )
