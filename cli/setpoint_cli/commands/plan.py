"""`setpoint plan`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from setpoint_cli.options.traffic import TimeUnit
from setpoint_cli.support import CommandError, explained
from setpoint_cli.views.progress import progress_bar
from setpoint_engine.core.errors import SettingError

if TYPE_CHECKING:
    from setpoint_engine.core.config import SchedulerConfig
    from setpoint_operator.spec import Spec
    from setpoint_tuner.planning import Plan, Setting
    from setpoint_tuner.policy import Policy
    from setpoint_tuner.profiles import Profile


def plan(
    file: Annotated[
        Path, Argument(help="An LLMDeployment manifest, for the SLO, the starting knobs and the bounds.")
    ],
    trace: Annotated[Path, Option(help="CSV or JSON Lines, with a time and two lengths for each request.")],
    profile: Annotated[
        str, Option(help="A file from `setpoint profile`, llama2-70b-8xh100 or llama2-70b-8xa100.")
    ],
    price: Annotated[
        float | None,
        Option(min=0, help="Of one replica for an hour, in place of the manifest's pricePerHour."),
    ] = None,
    stands_in: Annotated[
        bool, Option("--stands-in", help="The profile is of another model, which is to stand for this one.")
    ] = False,
    settings: Annotated[int, Option(min=10, max=5000, help="How many settings to search.")] = 120,
    time_unit: TimeUnit = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Find knobs, replicas and cost for a trace, before deploying.

    \b
    Examples:
      setpoint plan examples/chat.yaml --trace requests.csv --profile smol.json
      setpoint plan examples/rag-gpu.yaml --trace requests.csv \\
        --profile llama2-70b-8xh100 --stands-in --price 32
    """
    from setpoint_engine.core.knobs import Knob
    from setpoint_operator.manifest import ManifestError, read_manifest
    from setpoint_operator.runtimes import runtime_of
    from setpoint_tuner.planning import Planner
    from setpoint_tuner.profiles import ProfileError, load_profile
    from setpoint_tuner.traces import TraceError, read_trace

    if not math.isfinite(price or 0):
        raise CommandError("--price must be a number")
    with explained(ManifestError, ProfileError, TraceError, SettingError):
        spec, costs = read_manifest(file).spec, load_profile(profile)
        if not (stands_in or costs.is_of(spec.model)):
            raise CommandError(
                f"the profile is of {costs.model}, and the manifest's model is {spec.model}. Measure it "
                "with `setpoint profile`, or give --stands-in if the two cost the same to run"
            )
        runtime = runtime_of(spec)
        if costs.config.runtime is not spec.runtime:
            costs = costs.model_copy(update={"config": runtime.supposed_config(costs), "measured": False})
        policy = runtime.policy(spec, costs.config.capacity.in_full(costs.memory_share)).without(
            Knob.SPECULATION
        )
        policy = policy if price is None else replace(policy, hourly_price=price)
        requests = read_trace(trace, time_unit)
        with progress_bar("Searching the twin", settings) as advance:
            found = Planner(costs, _as_deployed(costs, spec, policy), policy).plan(
                requests, settings, advance
            )
    if not costs.is_of(spec.model):
        found.notes.append(f"These are the figures of {costs.model}, which stands in for {spec.model}.")
    if spec.engine.speculative:
        found.notes.append("Speculation is left out, since a trace doesn't show which drafts would hold.")
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        _show(found, spec, policy)


def _as_deployed(profile: "Profile", spec: "Spec", policy: "Policy") -> "SchedulerConfig":
    """The profile's engine, with what the manifest would change in it."""
    from setpoint_operator.spec.units import amount

    config, limit = profile.config, spec.resources.limits.get("memory")
    memory = (
        replace(config.memory, total_bytes=int(amount(limit))) if limit and profile.on_cpu else config.memory
    )
    return replace(
        config,
        memory=memory,
        max_model_len=spec.engine.max_model_len or config.max_model_len,
        capacity=policy.capacity,
        admission=spec.engine.admission,
        swap=replace(config.swap, mode=spec.engine.preemption_mode),
    )


def _show(found: "Plan", spec: "Spec", policy: "Policy") -> None:
    from rich.console import Console
    from rich.table import Table

    percentile = policy.slo.percentile
    basis = "Simulated, on a profile that was not measured on this engine" if found.simulated else "Predicted"
    skipped = ", ".join(f"{count:,} {why}" for why, count in found.skipped_because.items())
    print(f"{basis}: {found.profile}.")
    print(f"{found.requests:,} requests; {found.skipped:,} skipped{f' ({skipped})' if skipped else ''}.")
    print(f"The busiest five minutes ask for {found.peak_tokens_per_second:,g} output tokens/s.\n")
    table = Table("", "start", "best", box=None, pad_edge=False)
    start, best = _column(found.start, percentile), _column(found.best, percentile)
    for label in best | start:
        table.add_row(label, start.get(label, "-"), best.get(label, "-"))
    Console(markup=False, highlight=False).print(table, "")
    for target in found.out_of_reach:
        print(f"No setting can meet {target}, even for a lone request. The figures leave it out.")
    if not found.best.replicas:
        print("No setting meets all the targets together, even at a light load. Relax one of them.")
    for note in found.notes:
        print(note)
    if found.best.replicas:
        print("\nTo start from these, merge into the manifest:")
        count = f"  replicas: {found.best.replicas}"
        if scaling := spec.autoscaling:
            least = min(scaling.min_replicas, found.best.replicas)
            count = f"  autoscaling:\n    minReplicas: {least}\n    maxReplicas: {found.best.replicas}"
        print(policy.as_patch(found.best.knobs) + count)


def _column(setting: "Setting", percentile: float) -> dict[str, str]:
    from setpoint_tuner.slo import format_seconds

    figures = {knob.value: setting.knobs[knob] for knob in setting.knobs} | {
        "Tokens/s a replica, at the SLO": setting.tokens_per_second,
        "Replicas": setting.replicas,
        "Cost an hour": setting.cost_per_hour,
        "Cost of a million tokens": setting.cost_per_million_tokens,
    }
    waits = {
        f"p{percentile:g} {target} there": format_seconds(value) for target, value in setting.seconds.items()
    }
    return {label: f"{value:,g}" for label, value in figures.items() if value is not None} | waits
