"""What `setpoint plan` prints."""

from rich.console import Console
from rich.table import Column, Table

from setpoint_operator.spec import Spec
from setpoint_tuner.estimating.options import Ranking
from setpoint_tuner.planning import Plan, Setting
from setpoint_tuner.policy import Policy
from setpoint_tuner.slo import format_seconds

_WIDE = 200  # so that a narrow terminal wraps a row, and cuts no figure short


def show_plan(found: Plan, spec: Spec, policy: Policy) -> None:
    percentile = policy.slo.percentile
    basis = "Simulated, on a profile that was not measured on this engine" if found.simulated else "Predicted"
    print(f"{basis}: {found.profile}.")
    _show_traffic(found)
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


def show_ranking(found: Ranking) -> None:
    print(f"Estimated, and not measured: {found.model} on vLLM.")
    _show_traffic(found)
    headings = ("Cost/hour", "Replicas", "Tokens/s each", "Cost/1M", "Seqs", "Budget", "Chunk")
    table = Table("Option", *(Column(each, justify="right") for each in headings), box=None, pad_edge=False)
    for option in found.options:
        knobs = option.knobs
        table.add_row(
            option.name,
            f"{option.cost_per_hour:,.2f}",
            f"{option.replicas:,}",
            f"{option.tokens_per_second:,.0f}",
            f"{option.cost_per_million_tokens:,.3f}",
            *map(str, (knobs.max_num_seqs, knobs.max_num_batched_tokens, knobs.chunk_size)),
        )
    if found.options:
        Console(markup=False, highlight=False, width=_WIDE).print(table)
    else:
        print("No option meets the SLO.")
    if found.left_out:
        print("\nLeft out:", *(f"{each.name}: {each.reason}." for each in found.left_out), sep="\n  ")
    print("", *found.notes, sep="\n")


def _show_traffic(found: Plan | Ranking) -> None:
    skipped = ", ".join(f"{count:,} {why}" for why, count in found.skipped_because.items())
    if found.error:
        print(found.error.in_words)
    print(f"{found.requests:,} requests; {found.skipped:,} skipped{f' ({skipped})' if skipped else ''}.")
    print(f"The busiest five minutes ask for {found.peak_tokens_per_second:,g} output tokens/s.\n")


def _column(setting: Setting, percentile: float) -> dict[str, str]:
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
