"""`setpoint save`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from setpoint_cli.clients.resources import KubeContext, Name, Namespace, StateDir, load_resource
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError, explained

if TYPE_CHECKING:
    from setpoint_tuner.state import TunerState


def save(
    file: Annotated[Path, Argument(help="The deployment's manifest, or a Kustomize patch for it.")],
    name: Name = None,
    state_dir: StateDir = DEFAULT_STATE_DIR,
    namespace: Namespace = None,
    _context: KubeContext = None,
    cheapest: Annotated[
        bool, Option("--cheapest", help="Write the alternative that the last probe showed to be cheapest.")
    ] = False,
    alternative: Annotated[str | None, Option(help="Write this one of the measured alternatives.")] = None,
) -> None:
    """Write the promoted knobs into a manifest, and change nothing else in it.

    Applying the result changes nothing that runs. Applying an alternative rolls the engines.

    \b
    Examples:
      setpoint save examples/chat.yaml
      setpoint save examples/chat.yaml -n default
      setpoint save examples/alternatives.yaml --cheapest
    """
    from setpoint_operator.manifest import ManifestError, parse_spec, read_objects
    from setpoint_operator.manifest.saving import as_applied, leaves, with_patch, written_specs
    from setpoint_operator.runtimes import policy_of
    from setpoint_operator.spec.alternatives import laid_over
    from setpoint_operator.spec.names import KIND, TUNER_KIND
    from setpoint_operator.status import Status
    from setpoint_tuner.files import write_atomically

    if cheapest and alternative:
        raise CommandError("give --cheapest or --alternative, not both")
    with explained(ManifestError):
        if (
            TUNER_KIND in (kinds := [each.get("kind") for each in read_objects(file, list)])
            and KIND not in kinds
        ):
            raise CommandError(
                f"an {TUNER_KIND}'s knobs are kept as vLLM's flags, which `setpoint status` gives"
            )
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
    is_alternative = cheapest or alternative
    patch = _measured_patch(status.tuning, alternative) if is_alternative else {"engine": knobs}
    with explained(ManifestError, OSError):
        applied = partial(as_applied, running=resource["spec"], is_patch=_is_a_patch(file))
        spec, patched = applied(manifests[name]), laid_over(manifests[name], patch)
        if is_alternative and patched == manifests[name]:
            print(f"{file} already gives that alternative.")
            return
        if spec.policy().subject != policy.subject:
            raise CommandError(f"the knobs were tuned for another model or other resources than {file} has")
        if not is_alternative and policy_of(spec, status.engine_defaults).start == status.tuning.knobs:
            print(f"{file} already gives the knobs in force.")
            return
        applied(patched)  # they may be past its bounds
        write_atomically(file.resolve(), with_patch(file.read_bytes(), name, patch))
    print(f"Wrote to {file}: {' '.join(f'{path[-1]}={value}' for path, value in leaves(patch))}")


def _measured_patch(state: "TunerState", name: str | None) -> dict[str, Any]:
    """With no name, the cheapest's."""
    import yaml

    if not (state.probes and (measurement := state.probes.measurement)):
        raise CommandError("nothing has been measured; run `setpoint probe` first")
    if not (name := name or measurement.cheapest):
        raise CommandError("no alternative is known to be cheaper than what runs now; see `setpoint status`")
    patches = {each.name: each.patch for each in measurement.results if each.patch}
    if name not in patches:
        raise CommandError(
            f"no alternative {name!r} was measured; the last probe measured {', '.join(patches) or 'none'}"
        )
    return dict(yaml.safe_load(patches[name])["spec"])


def _is_a_patch(file: Path) -> bool:
    from setpoint_operator.manifest import read_objects

    overlays = (each for path in file.parent.glob("kustomization.y*ml") for each in read_objects(path, list))
    patches = (each.get(field, "") for each in overlays for field in ("patches", "patchesStrategicMerge"))
    return any(file.name in str(each) for each in patches)
