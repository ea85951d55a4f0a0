"""`setpoint report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from setpoint_cli.status import load_resource
from setpoint_cli.support import DEFAULT_STATE_DIR, CommandError, explained
from setpoint_cli.traffic_options import check_writable


def report(
    name: Annotated[
        str | None, Argument(help="Which deployment. Locally, by default the one that runs.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    state_dir: Annotated[Path, Option(help="The folder that `setpoint up` was given.")] = DEFAULT_STATE_DIR,
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="Look in the current cluster instead.")
    ] = None,
) -> None:
    """Write what the tuner has tried and found as one self-contained HTML page.

    Example: setpoint report -o report.html
    """
    from setpoint_operator.manifest import ManifestError, parse_spec
    from setpoint_operator.status import Status
    from setpoint_tuner.report import render_report

    check_writable(output)
    resource = load_resource(name, state_dir, namespace)
    if not (state := Status.model_validate(resource.get("status", {})).tuning):
        raise CommandError("it has no tuning status yet; `setpoint status` says why")
    with explained(ManifestError, OSError):
        spec = parse_spec(resource["spec"])
        page = render_report(resource["metadata"]["name"], spec.model, spec.policy(), state)
        output.write_text(page, encoding="utf-8", errors="replace")
    print(f"Wrote {output}.")
