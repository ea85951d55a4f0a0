"""`setpoint save`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from setpoint_cli.clients.resources import Name, Namespace, StateDir, load_resource
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError, explained


def save(
    file: Annotated[Path, Argument(help="The deployment's manifest, or a Kustomize patch for it.")],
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
    from setpoint_operator.manifest import ManifestError, parse_spec, read_objects
    from setpoint_operator.manifest.saving import as_applied, with_knobs, written_specs
    from setpoint_operator.runtimes import policy_of
    from setpoint_operator.status import Status
    from setpoint_tuner.files import write_atomically

    with explained(ManifestError):
        manifests = read_objects(file, written_specs)
        name = name or (next(iter(manifests)) if len(manifests) == 1 else None)
        resource = load_resource(name, state_dir, namespace)
        status, name = Status.model_validate(resource.get("status", {})), resource["metadata"]["name"]
        policy = policy_of(parse_spec(resource["spec"]), status.engine_defaults)
    if not (status.tuning and policy.defaults):
        raise CommandError("it has no knobs yet; `setpoint status` says why")
    if name not in manifests:
        raise CommandError(f"{file} has no LLMDeployment named {name}")
    knobs = {
        knob.value: status.tuning.knobs[knob] for knob in policy.knobs if knob not in policy.set_at_start
    }
    with explained(ManifestError, OSError):
        applied = partial(as_applied, running=resource["spec"], is_patch=_is_a_patch(file))
        spec = applied(manifests[name])
        if spec.policy().subject != policy.subject:
            raise CommandError(f"the knobs were tuned for another model or other resources than {file} has")
        if policy_of(spec, status.engine_defaults).start == status.tuning.knobs:
            print(f"{file} already gives the knobs in force.")
            return
        engine = manifests[name].get("engine", {}) | knobs
        applied(manifests[name] | {"engine": engine})  # they may be past its bounds
        write_atomically(file.resolve(), with_knobs(file.read_bytes(), name, knobs))
    print(f"Wrote to {file}: {' '.join(f'{knob}={value}' for knob, value in knobs.items())}")


def _is_a_patch(file: Path) -> bool:
    from setpoint_operator.manifest import read_objects

    overlays = (each for path in file.parent.glob("kustomization.y*ml") for each in read_objects(path, list))
    patches = (each.get(field, "") for each in overlays for field in ("patches", "patchesStrategicMerge"))
    return any(file.name in str(each) for each in patches)
