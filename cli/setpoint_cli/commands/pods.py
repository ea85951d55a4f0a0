"""`setpoint gateway`, `setpoint operator` and `setpoint fetch`: what the pods run."""

import os
import platform
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from setpoint_cli.support import (
    IN_A_POD,
    CommandError,
    Host,
    Port,
    bind,
    explained,
    port_may_be_taken,
    require_engine,
    start_logging,
)
from setpoint_cli.termination import exit_on_sigterm
from setpoint_engine.supervision import admin_token

ENGINE_IMAGE = "setpoint-engine:0.2.0"
CUDA_IMAGE = "setpoint-engine-cuda:0.2.0"
GATEWAY_IMAGE = "setpoint:0.2.0"
EngineImage = Annotated[str, Option(help="The image for engine pods.")]
CudaImage = Annotated[str, Option(help="The image for engine pods that have GPUs.")]
GatewayImage = Annotated[str, Option(help="The image for gateway pods.")]


def gateway(
    config: Annotated[Path, Option(help='A JSON file such as {"engines": ["http://127.0.0.1:8001"]}.')],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    metrics_port: Annotated[
        int | None,
        Option(min=1, max=65535, help="Serve /metrics here too, with no token and through a drain."),
    ] = None,
) -> None:
    """Run a gateway in front of engines.

    `setpoint up` and the operator do this for you.

    \b
    Examples:
      setpoint gateway --config gateway.json --port 8080
    """
    import uvloop  # each token costs the gateway a read and a write, which this makes cheaper

    from setpoint_gateway.engines.discovery import ConfigError
    from setpoint_gateway.serve import serve

    if metrics_port == port:
        raise CommandError("--metrics-port must differ from --port")
    start_logging()
    with explained(ConfigError), port_may_be_taken(host, port):
        for_metrics = bind(host, metrics_port) if metrics_port else None
        uvloop.run(serve(config, bind(host, port), admin_token(), for_metrics))


def operator(
    engine_image: EngineImage = ENGINE_IMAGE,
    cuda_image: CudaImage = CUDA_IMAGE,
    gateway_image: GatewayImage = GATEWAY_IMAGE,
    namespace: Annotated[
        list[str] | None, Option("--namespace", "-n", help="Watch only this one. May be repeated.")
    ] = None,
    own_namespace: Annotated[
        str | None, Option(help="Where the operator's pods are. Engines' NetworkPolicies admit them.")
    ] = None,
    scraper_namespace: Annotated[
        list[str] | None, Option(help="Engines' NetworkPolicies admit its pods too. May be repeated.")
    ] = None,
    lease: Annotated[
        str | None, Option(help="Act only while holding the Lease of this name, in --own-namespace.")
    ] = None,
    search_workers: Annotated[int, Option(min=1, max=64, help="Processes that search for knobs.")] = 1,
    log_format: Annotated[Literal["json", "text"], Option(help="One JSON object a line, or text.")] = "json",
    host: Host = "127.0.0.1",
    port: Annotated[int | None, Option(min=1, max=65535, help="Serve /health and /metrics here.")] = None,
) -> None:
    """Run the Kubernetes operator.

    The Helm chart does this for you. Outside a cluster, it acts on KUBECONFIG's current context.

    \b
    Examples:
      setpoint operator -n team --log-format text
    """
    if lease and not own_namespace:
        raise CommandError("--lease needs --own-namespace, which is where the Lease is kept")
    import uvloop

    from setpoint_operator.kube.client.api import NoClusterError
    from setpoint_operator.kube.client.lease import LeaseLostError
    from setpoint_operator.kube.objects.children import Installation
    from setpoint_operator.kube.operator import Settings, run_operator

    start_logging(as_json=log_format == "json")
    settings = Settings(
        Installation(
            engine_image,
            cuda_image,
            gateway_image,
            own_namespace,
            tuple(scraper_namespace or ()),
            is_ipv6=":" in os.environ.get(IN_A_POD, ""),
        ),
        namespaces=list(dict.fromkeys(namespace or ())),
        lease=lease,
        # A pod's container never runs twice at once, so after a crash it needn't wait for its own Lease.
        identity=os.environ.get("SETPOINT_POD_NAME") or f"{platform.node()}-{os.getpid()}",
        search_workers=search_workers,
    )
    with explained(NoClusterError, LeaseLostError):
        uvloop.run(run_operator(settings, bind(host, port) if port else None))


def fetch(
    url: Annotated[str, Argument(help="s3://BUCKET/FOLDER, which holds config.json.")],
    folder: Annotated[Path, Argument(help="Where to put it. Files that are current are left alone.")],
) -> None:
    """Copy a model from S3, as the AWS_ variables say.

    `setpoint up` and the operator do this for you.

    \b
    Examples:
      setpoint fetch s3://models/llama models/llama
    """
    exit_on_sigterm()
    require_engine()
    from setpoint_operator.fetch import FetchError
    from setpoint_operator.fetch import fetch as copy

    start_logging()
    with explained(FetchError):
        copy(url, folder)
