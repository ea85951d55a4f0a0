"""`setpoint save`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from setpoint_cli.resources import Name, Namespace, StateDir, load_resource
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError, explained


def save(
    file: Annotated[Path, Argument(help="The manifest that the deployment was made from.")],
    name: Name = None,
    state_dir: StateDir = DEFAULT_STATE_DIR,
    namespace: Namespace = None,
) -> None:
    """Write the promoted knobs into a manifest, and change nothing else in it.

    Applying the result changes nothing that runs.

    \b
    Examples:
      setpoint save examples/chat.yaml
      setpoint save examples/chat.yaml -n default
    """
    from setpoint_operator.manifest import ManifestError, parse_spec, read_any_manifests
    from setpoint_operator.runtimes import policy_of
    from setpoint_operator.saving import with_knobs
    from setpoint_operator.status import Status
    from setpoint_tuner.files import write_atomically

    with explained(ManifestError):
        manifests = {each.name: each for each in read_any_manifests(file)}
        name = name or (next(iter(manifests)) if len(manifests) == 1 else None)
        resource = load_resource(name, state_dir, namespace)
        status, name = Status.model_validate(resource.get("status", {})), resource["metadata"]["name"]
        policy = policy_of(parse_spec(resource["spec"]), status.engine_defaults)
    if not (status.tuning and policy.defaults):
        raise CommandError("it has no knobs yet; `setpoint status` says why")
    if name not in manifests:
        raise CommandError(f"{file} has no LLMDeployment named {name}")
    if manifests[name].spec.policy().subject != policy.subject:
        raise CommandError(f"the knobs were tuned for another model or other resources than {file} has")
    if policy_of(manifests[name].spec, status.engine_defaults).start == status.tuning.knobs:
        print(f"{file} already gives the knobs in force.")
        return
    knobs = {
        knob.value: status.tuning.knobs[knob] for knob in policy.knobs if knob not in policy.set_at_start
    }
    with explained(ManifestError, OSError):
        write_atomically(file.resolve(), with_knobs(file.read_bytes(), name, knobs))
    print(f"Wrote to {file}: {' '.join(f'{knob}={value}' for knob, value in knobs.items())}")
