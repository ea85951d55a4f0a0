"""`setpoint up`."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from setpoint_cli.support import DEFAULT_STATE_DIR, Host, bind, explained, require_runtime, start_logging


def up(
    file: Annotated[
        Path, Argument(help="An LLMDeployment, several with an LLMGateway, or LLMTuners. Edits apply live.")
    ],
    host: Host = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The gateway's port.")] = 8000,
    state_dir: Annotated[
        Path, Option(help="Where the promoted knobs and the logs are kept.")
    ] = DEFAULT_STATE_DIR,
) -> None:
    """Run a manifest on this machine, until Ctrl-C.

    It needs no cluster. `setpoint status --watch` follows it from another terminal.

    \b
    Examples:
      setpoint up examples/chat.yaml
      setpoint up examples/shared.yaml --port 8080 --state-dir shared
    """
    from setpoint_operator.manifest import ManifestError, read_local_bundle

    with explained(ManifestError):
        bundle = read_local_bundle(file)
    for manifest in bundle.deployments:
        require_runtime(manifest.spec)
    if bundle.deployments or bundle.gateways:
        with bind(host, port) as listener:  # a port in use is reported now, not after the model has loaded
            port = listener.getsockname()[1]

    from setpoint_operator.local.runs import StartError
    from setpoint_operator.local.store import StateError, Store
    from setpoint_operator.local.up import Up

    start_logging()
    with explained(StateError, StartError):
        asyncio.run(Up(file, bundle, _say).run(Store(state_dir), host, port))
    if bundle.tuners:
        _say("Attached engines are back at their own flags.")
    _say("Stopped. The next `setpoint up` resumes from the promoted knobs.")


def _say(line: str) -> None:
    with suppress(OSError):  # a closed terminal must not stop the serving
        print(time.strftime("%H:%M:%S"), line, flush=True)
