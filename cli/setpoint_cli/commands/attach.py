"""`setpoint attach`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from setpoint_cli.support import CommandError, explained
from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE
from setpoint_engine.supervision import admin_token

if TYPE_CHECKING:
    from setpoint_operator.importing.attaching import Attachment

Target = Annotated[str | None, Option(help="The LLMTuner's target, such as 2s or 80ms.", metavar="DURATION")]


def attach(
    source: Annotated[
        list[str], Argument(help="A file of Kubernetes objects, - for standard input, or -- and a command.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a Kustomize component into this folder instead.")
    ] = None,
    name: Annotated[str | None, Option(help="The LLMTuner's. By default, the workload's.")] = None,
    container: Annotated[
        str | None, Option(help="Which one runs vLLM, if its command doesn't show it.")
    ] = None,
    time_to_first_token: Target = None,
    inter_token_latency: Target = None,
    latency: Target = None,
) -> None:
    """Add the plugin to a vLLM that you already run.

    For a workload it prints a patch and an LLMTuner. A command is run with the plugin in it.

    \b
    Examples:
      setpoint attach examples/from-vllm/deployment.yaml --time-to-first-token 2s
      setpoint attach -- vllm serve Qwen/Qwen3-8B --port 8001
    """
    targets = {
        "timeToFirstToken": time_to_first_token,
        "interTokenLatency": inter_token_latency,
        "latency": latency,
    }
    slo = {target: limit for target, limit in targets.items() if limit}
    if "--" in sys.argv:
        if output or name or container or slo:
            raise CommandError(
                "with a command, options have no meaning; an LLMTuner lists it in spec.endpoints"
            )
        _become(source)
    if source[1:]:
        raise CommandError("give one file, such as the output of `kubectl kustomize`; or -- and a command")
    found = _read(source[0], slo or {"timeToFirstToken": "2s"}, name, container)
    if output:
        with explained(OSError):
            _write_component(found, output)
        print(f"Wrote {output}. Add it to `components` in your kustomization.yaml.")
    else:
        print(_as_yaml(*(part for each in found for part in (each.tuner, each.patch))), end="")
    if not slo:
        print("spec.slo has a first token within 2s. Put your own targets there.", file=sys.stderr)


def _become(command: list[str]) -> None:
    """In this process's place, so that signals and the exit code are the command's own."""
    from hashlib import sha256

    from setpoint_operator.runtimes.plugin import attaching_variables, plugin_archive, write_plugin

    if not admin_token():
        print(
            f"warning: no tuner can reach it, since {ADMIN_TOKEN_VARIABLE} isn't set",
            file=sys.stderr,
            flush=True,
        )
    # A folder for each version, since another vLLM may be running from the last.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "setpoint" / sha256(plugin_archive(attaches=True)).hexdigest()[:12]
    with explained(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        variables = attaching_variables(str(write_plugin(folder, attaches=True)), os.environ)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        raise CommandError(f"{command[0]} can't be run: {error.strerror}") from None


def _read(file: str, slo: dict[str, str], name: str | None, container: str | None) -> list["Attachment"]:
    from setpoint_operator.importing.attaching import attachments
    from setpoint_operator.manifest import ManifestError, parse_bundle, read_objects

    with explained(ManifestError):
        path = Path("/dev/stdin" if file == "-" else file)
        found = read_objects(path, lambda objects: attachments(objects, slo, name, container))
        parse_bundle(_as_yaml(*(each.tuner for each in found)).encode(), for_cluster=True)
    return found


def _write_component(found: list["Attachment"], folder: Path) -> None:
    from setpoint_tuner.files import write_atomically

    patches = {f"{each.tuner['metadata']['name']}-patch.yaml": each.patch for each in found}
    component = {
        "apiVersion": "kustomize.config.k8s.io/v1alpha1",
        "kind": "Component",
        "resources": ["llmtuner.yaml"],
        "patches": [{"path": name} for name in patches],
    }
    files = {name: _as_yaml(patch) for name, patch in patches.items()}
    files |= {
        "llmtuner.yaml": _as_yaml(*(each.tuner for each in found)),
        "kustomization.yaml": _as_yaml(component),
    }
    if len(patches) < len(found):
        raise CommandError("two of its workloads have one name; attach each namespace by itself")
    for name, text in files.items():
        if (folder / name).exists() and (folder / name).read_bytes() != text.encode():
            raise CommandError(f"{folder / name} exists, and would be overwritten; give -o another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        write_atomically(folder / name, text)


def _as_yaml(*documents: object) -> str:
    import yaml

    return yaml.safe_dump_all(json.loads(json.dumps(documents)), sort_keys=False)  # JSON has no anchors
