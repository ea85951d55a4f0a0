"""`setpoint validate` and `setpoint render`: what a cluster would say and make, with no cluster."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from setpoint_cli.pods import CUDA_IMAGE, ENGINE_IMAGE, GATEWAY_IMAGE, CudaImage, EngineImage, GatewayImage
from setpoint_cli.support import CommandError, explained

if TYPE_CHECKING:
    from setpoint_operator.manifest import Manifest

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
            for manifest in _read(file):
                print(f"{file}: {manifest.name} is valid")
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

    from setpoint_operator.kube.children import Installation, preview

    installation = Installation(engine_image, cuda_image, gateway_image)
    objects = [
        child
        for file in files
        for manifest in _read(file)
        for child in preview(manifest.name, manifest.namespace or namespace, manifest.spec, installation)
    ]
    # Through JSON, so that shared values aren't printed as anchors.
    yaml.safe_dump_all(json.loads(json.dumps(objects)), sys.stdout, sort_keys=False)


def _read(file: Path) -> list["Manifest"]:
    from setpoint_operator.manifest import ManifestError, read_manifests

    with explained(ManifestError):
        return read_manifests(Path("/dev/stdin") if str(file) == "-" else file)
