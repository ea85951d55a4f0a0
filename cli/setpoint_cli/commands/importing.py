"""`setpoint import`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from setpoint_cli.support import CommandError, explained

if TYPE_CHECKING:
    from setpoint_operator.importing.draft import Draft


def import_vllm(
    source: Annotated[
        list[str], Argument(help="A file of Kubernetes objects, - for standard input, or -- and a command.")
    ],
    name: Annotated[str | None, Option(help="For a command. By default, from the model's.")] = None,
) -> None:
    """Print the LLMDeployment for a vLLM workload or command line.

    It is in Recommend mode, which changes no knob. What it couldn't carry over is listed on stderr.

    \b
    Examples:
      setpoint import examples/from-vllm/deployment.yaml
      setpoint import -- vllm serve Qwen/Qwen3-8B --max-model-len 8K --enforce-eager
    """
    import yaml

    from setpoint_operator.manifest import ManifestError

    with explained(ManifestError):
        is_command = len(source) > 1 or (" " in source[0] and not Path(source[0][:255]).exists())
        drafts = [_from_command(source, name)] if is_command else _from_file(source[0])
    # Through JSON, so that shared values aren't printed as anchors.
    yaml.safe_dump_all(
        json.loads(json.dumps([each.as_resource() for each in drafts])), sys.stdout, sort_keys=False
    )
    for draft in drafts:
        notes = {
            "Not carried over to": draft.left_out,
            "To check in": draft.to_check,
            "As it is, these keep vLLM from starting in": draft.wont_start,
        }
        for heading, lines in notes.items():
            if lines:
                print(f"{heading} {draft.metadata['name']}:", *lines, sep="\n- ", file=sys.stderr)


def _from_command(words: list[str], name: str | None) -> "Draft":
    from setpoint_operator.importing.workload import import_command

    if not (draft := import_command(words if len(words) > 1 else ["sh", "-c", *words], name)):
        raise CommandError("give one file, or a command with `vllm serve` after --")
    return draft


def _from_file(file: str) -> list["Draft"]:
    from setpoint_operator.importing.workload import import_workloads
    from setpoint_operator.manifest import read_objects

    return read_objects(Path("/dev/stdin" if file == "-" else file), import_workloads)
