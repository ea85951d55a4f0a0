"""`setpoint gateway` and `setpoint operator`: what the pods run."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option

from setpoint_cli.support import Host, Port, admin_token, bind, explained, start_logging


def gateway(
    config: Annotated[Path, Option(help='A JSON file such as {"engines": ["http://127.0.0.1:8001"]}.')],
    host: Host = "127.0.0.1",
    port: Port = 8000,
) -> None:
    """Run a gateway in front of engines. `setpoint up` and the operator do this for you."""
    from setpoint_gateway.discovery import ConfigError
    from setpoint_gateway.serve import serve

    start_logging()
    with explained(ConfigError):
        asyncio.run(serve(config, bind(host, port), admin_token()))


def operator(
    engine_image: Annotated[str, Option(help="The image for engine pods.")] = "setpoint-engine:0.1.0",
    gateway_image: Annotated[str, Option(help="The image for gateway pods.")] = "setpoint:0.1.0",
    namespace: Annotated[
        list[str] | None, Option("--namespace", "-n", help="Watch only this one. May be repeated.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Annotated[int | None, Option(min=1, max=65535, help="Serve /health on this port.")] = None,
) -> None:
    """Run the Kubernetes operator. The Helm chart does this for you."""
    from setpoint_gateway.config import pod_url
    from setpoint_operator.kube.api import NoClusterError
    from setpoint_operator.kube.backend import Images
    from setpoint_operator.kube.operator import run_operator

    start_logging()
    liveness_url = f"{pod_url(host, port)}/health" if port else None
    with explained(NoClusterError):
        asyncio.run(
            run_operator(
                Images(engine_image, gateway_image), namespaces=namespace or [], liveness_url=liveness_url
            )
        )
