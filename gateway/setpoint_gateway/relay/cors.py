"""Lets a web page on another origin call the clients' routes, as vLLM does."""

from collections.abc import Collection

from aiohttp import web

from setpoint_gateway.errors import error_response

_NOT_FOR_CLIENTS = ("/admin", "/metrics")


def preflight_answer(request: web.Request, origins: Collection[str]) -> web.Response | None:
    """None for any other request. A preflight has no key."""
    if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
        return None
    if not headers_for(request, origins):
        return error_response(400, "this origin isn't allowed", "origin_not_allowed")
    allowed = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": "600"}
    if (asked := request.headers.get("Access-Control-Request-Headers", "")).isascii() and asked:
        allowed["Access-Control-Allow-Headers"] = asked
    return web.Response(text="OK", headers=allowed)


def headers_for(request: web.Request, origins: Collection[str]) -> dict[str, str]:
    origin = request.headers.get("Origin")
    if not origin or request.path.startswith(_NOT_FOR_CLIENTS) or not ("*" in origins or origin in origins):
        return {}
    allowed = {"Access-Control-Allow-Origin": "*" if "*" in origins else origin, "Vary": "Origin"}
    return allowed | {"Access-Control-Expose-Headers": "*"}
