"""`setpoint validate` and `setpoint render`: what a cluster would say and make, with no cluster."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from setpoint_cli.commands.pods import (
    CUDA_IMAGE,
    ENGINE_IMAGE,
    GATEWAY_IMAGE,
    CudaImage,
    EngineImage,
    GatewayImage,
)
from setpoint_cli.support import CommandError, explained

if TYPE_CHECKING:
    from setpoint_operator.manifest import Bundle

Files = Annotated[list[Path], Argument(help="Manifests, or - for standard input.", allow_dash=True)]


def validate(files: Files) -> None:
    """Check manifests as a cluster would, with no cluster.

    \b
    Examples:
      setpoint validate examples/chat.yaml examples/shared.yaml
      kustomize build examples/per-tenant | setpoint validate -
    """
    problems = []
    for file in files:
        try:
            bundle = _read(file)
            for name in bundle.names:
                print(f"{file}: {name} is valid")
        except CommandError as error:
            problems.append(str(error))
    if problems:
        raise CommandError("\nerror: ".join(problems))


def render(
    files: Files,
    namespace: Annotated[
        str, Option("--namespace", "-n", help="For a resource that names none.")
    ] = "default",
    engine_image: EngineImage = ENGINE_IMAGE,
    cuda_image: CudaImage = CUDA_IMAGE,
    gateway_image: GatewayImage = GATEWAY_IMAGE,
) -> None:
    """Print the objects that the operator would make.

    Secrets are printed without their data.

    \b
    Examples:
      setpoint render examples/chat.yaml
      setpoint render examples/shared.yaml -n team
    """
    import json

    import yaml

    from setpoint_operator.kube.objects.children import Installation, preview, preview_gateway

    installation = Installation(engine_image, cuda_image, gateway_image)
    objects = []
    for bundle in map(_read, files):
        for gateway in bundle.gateways:
            objects += preview_gateway(
                gateway.name, gateway.namespace or namespace, gateway.spec, installation
            )
        for manifest in bundle.deployments:
            objects += preview(manifest.name, manifest.namespace or namespace, manifest.spec, installation)
    # Through JSON, so that shared values aren't printed as anchors.
    yaml.safe_dump_all(json.loads(json.dumps(objects)), sys.stdout, sort_keys=False)


def _read(file: Path) -> "Bundle":
    from setpoint_operator.manifest import ManifestError, read_bundle

    with explained(ManifestError):
        return read_bundle(Path("/dev/stdin") if str(file) == "-" else file)
