"""`setpoint report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from setpoint_cli.clients.resources import KubeContext, Name, Namespace, StateDir, load_resource
from setpoint_cli.options.traffic import check_writable
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError, explained


def report(
    name: Name = None,
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    state_dir: StateDir = DEFAULT_STATE_DIR,
    namespace: Namespace = None,
    _context: KubeContext = None,
) -> None:
    """Draw what the tuner has tried and measured, as one HTML page.

    \b
    Examples:
      setpoint report -o report.html
      setpoint report chat -n default
    """
    from setpoint_operator.control.attached.decision import policy_for
    from setpoint_operator.manifest import ManifestError, parse_spec, parse_tuner_spec
    from setpoint_operator.runtimes import policy_of
    from setpoint_operator.status import TunerStatus
    from setpoint_operator.status.salvage import status_of
    from setpoint_tuner.offline.report import render_report

    check_writable(output)
    resource = load_resource(name, state_dir, namespace)
    status, _ = status_of(resource)
    if not (state := status.tuning):
        raise CommandError("it has no tuning status yet; `setpoint status` says why")
    with explained(ManifestError, OSError):
        if isinstance(status, TunerStatus):
            model = status.engines.model if status.engines else ""
            policy = policy_for(parse_tuner_spec(resource["spec"]), status.engines)
        else:
            spec = parse_spec(resource["spec"])
            model, policy = spec.model, policy_of(spec, status.engine_defaults)
        page = render_report(resource["metadata"]["name"], model, policy, state)
        output.write_text(page, encoding="utf-8", errors="replace")
    print(f"Wrote {output}.")
