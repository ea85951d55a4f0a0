"""The answer to /v1/models, where no one engine can give it."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from setpoint_gateway.errors import RefusalError
from setpoint_gateway.pool import Pool


async def list_models(pools: Mapping[str, Pool], wanted: str | None) -> web.Response:
    """`pools` is by model. With `wanted`, only that one's card."""
    asked = list(set(pools.values()))
    contexts = dict(zip(asked, await asyncio.gather(*(each.fleet.context() for each in asked)), strict=True))
    cards = {
        name: _card(name, pool, pools) | {"max_model_len": contexts[pool]}
        for name, pool in pools.items()
        if name == pool.config.model or not pool.fleet.has_failed(name)
    }
    if wanted is None:
        return web.json_response({"object": "list", "data": list(cards.values())})
    if wanted not in cards:
        choices = ", ".join(list(cards)[:8]) or "another key"
        raise RefusalError(404, f"that model is not served here; use {choices}", code="model_not_found")
    return web.json_response(cards[wanted])


def _card(name: str, pool: Pool, visible: Mapping[str, Pool]) -> dict[str, Any]:
    card, base = {"id": name, "object": "model", "created": 0, "owned_by": "setpoint"}, pool.config.model
    return card | {"parent": base} if name != base and base in visible else card
