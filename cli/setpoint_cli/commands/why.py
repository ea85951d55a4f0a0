"""`setpoint why`."""

import asyncio
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from setpoint_cli.clients.resources import KubeContext, Namespace, StateDir
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError


def why(
    request_id: Annotated[str, Argument(help="The X-Request-Id of an answer, or one that its client sent.")],
    state_dir: StateDir = DEFAULT_STATE_DIR,
    namespace: Namespace = None,
    _context: KubeContext = None,
    as_json: Annotated[
        bool, Option("--json", help="Print a JSON line for each request with that id.")
    ] = False,
) -> None:
    """Say where one recent request's time went.

    \b
    Examples:
      setpoint why order-1234
      setpoint why 7c9e6679742540de944be07fc1f90ae7 -n default
    """
    from setpoint_cli.views.why import breakdown, describe

    accounts = [breakdown(each) for each in asyncio.run(_find(request_id, state_dir, namespace))]
    print("\n".join(map(json.dumps, accounts)) if as_json else "\n\n".join(map(describe, accounts)))


async def _find(request_id: str, state_dir: Path, namespace: str | None) -> list[dict[str, Any]]:
    from setpoint_cli.clients.gateways import UNREACHABLE, gateways

    found, silent = [], []
    async with gateways(state_dir, namespace) as every:
        asking = (gateway.get("/admin/requests", {"id": request_id}) for gateway in every)
        for gateway, answer in zip(every, await asyncio.gather(*asking, return_exceptions=True), strict=True):
            if isinstance(answer, UNREACHABLE):
                silent.append(f" {gateway.name} didn't answer: {str(answer) or 'timed out'}.")
            elif isinstance(answer, BaseException):
                raise answer
            else:
                found += [
                    each | {"deployment": each["deployment"] or gateway.deployment}
                    for each in answer["requests"]
                ]
    if not found:
        raise CommandError(
            f"no recent request has the id {request_id!r}. A gateway remembers its last few thousand, "
            f"and its access log has the rest.{''.join(silent[:3])}"
        )
    return sorted(found, key=lambda each: each["time"])
