"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from setpoint_engine.core.errors import RequestError, SettingError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)


HANDLED = (ApiError, RequestError, SettingError, HTTPException, Exception)


async def respond_to_error(request: Request, error: Exception) -> JSONResponse:
    match error:
        case ApiError():
            return error.response()
        case RequestError():
            return ApiError(400, str(error), param=error.param, code=error.code).response()
        case SettingError():
            return ApiError(400, str(error)).response()
        case HTTPException():
            return ApiError(
                error.status_code, f"{request.method} {request.url.path}: {error.detail}"
            ).response()
        case _:
            return ApiError(500, "the server failed on this request; its log has the cause").response()
