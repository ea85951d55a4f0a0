"""Bearer tokens, checked before routing so that no route can be left open by mistake."""

from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from setpoint_engine.core.wire import GATEWAY_HEADER
from setpoint_engine.server.errors import ApiError

_OPEN_PATHS = ("/health", "/ready", "/metrics")


class BearerAuth:
    """Plain ASGI: FastAPI's HTTP middleware would hide a client's disconnect from the routes."""

    def __init__(self, app: ASGIApp, *, api_key: str | None, admin_token: str | None) -> None:
        self._app = app
        self._api_key = api_key
        self._admin_token = admin_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        if scope["path"].startswith("/admin"):
            if not self._admin_token:
                return ApiError(403, "/admin is closed, because SETPOINT_ADMIN_TOKEN is not set")
            if not _carries(scope, self._admin_token):
                return ApiError(401, "/admin needs the header `Authorization: Bearer $SETPOINT_ADMIN_TOKEN`")
        elif self._api_key and scope["path"] not in _OPEN_PATHS and not self._has_key(scope):
            return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return None

    def _has_key(self, scope: Scope) -> bool:
        return any(_carries(scope, secret) for secret in (self._api_key, self._admin_token) if secret)


def is_from_gateway(headers: Headers, admin_token: str | None) -> bool:
    given = headers.get(GATEWAY_HEADER, "").encode("latin-1")
    return bool(admin_token) and compare_digest(given, str(admin_token).encode())


def _carries(scope: Scope, secret: str) -> bool:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and compare_digest(token.strip().encode("latin-1"), secret.encode())
