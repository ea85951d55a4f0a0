"""Reads an engine's records once, for the commands that work without a control loop."""

from collections.abc import Iterable, Iterator

import aiohttp
from pydantic import TypeAdapter

from setpoint_engine.core.records import EngineReport

REPORT = TypeAdapter(EngineReport)


class RecordsError(Exception):
    pass


async def read_report(session: aiohttp.ClientSession, url: str, step_cursor: int = 0) -> EngineReport:
    """The session must carry the admin token."""
    try:
        async with session.get(
            f"{url}/admin/records", params={"steps": step_cursor}, allow_redirects=False
        ) as reply:
            if reply.status in (401, 403):
                raise RecordsError(f"{url} refused us: set SETPOINT_ADMIN_TOKEN to its admin token")
            reply.raise_for_status()
            return REPORT.validate_json(await reply.read())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise RecordsError(f"{url} didn't answer as an engine does: {cause}") from None


def as_trace(reports: Iterable[EngineReport], now: float) -> Iterator[dict[str, float]]:
    """Rows that `read_trace` takes, in order. Times are seconds since the epoch."""
    rows = [
        (
            round(now - report.now + each.arrival, 4),
            each.prompt_tokens,
            each.output_tokens,
            each.cached_tokens,
        )
        for report in reports
        for each in report.requests
        if each.output_tokens
    ]
    names = ("timestamp", "prompt_tokens", "output_tokens", "cached_tokens")
    return (dict(zip(names, row, strict=True)) for row in sorted(rows))
