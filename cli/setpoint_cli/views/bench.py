"""What `setpoint bench` prints for people."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from setpoint_tuner.load.run import Summary
    from setpoint_tuner.load.sweep import Run, Sweep
    from setpoint_tuner.load.waits import Judgement


def summary_as_text(summary: "Summary") -> str:
    kinds = ", ".join(f"{count} {kind}" for kind, count in summary.failures.items())
    failed = f"{summary.failed} failed ({kinds})" if kinds else "none failed"
    lines = [
        f"{summary.requests} requests in {summary.seconds:g} s; {failed}.",
        *([f"The first failure: {summary.first_failure!r}"] if kinds else []),
        f"{summary.output_tokens} output tokens, {summary.tokens_per_second:g} a second.",
        f"{'':18}{'p50':>9}{'p95':>9}{'p99':>9}",
    ]
    for name, row in summary.percentiles.items():
        lines.append(f"{name:18}" + "".join(f"{_seconds(each, summary):>9}" for each in row.values()))
    lines += [f"Warning: {each}" for each in summary.warnings]
    if slo := summary.slo:
        lines.append(f"The SLO is {'met' if slo.met else 'missed'}: {_readings(slo, summary)}.")
    return "\n".join(lines)


def run_as_text(run: "Run") -> str:
    verdict = "holds" if run.holds else "misses" if run.keeps_up else "falls behind"
    readings = _readings(run.summary.slo, run.summary) if run.summary.slo else ""
    return f"At {run.requests_per_second:g} requests/s, it {verdict}: {readings}."


def sweep_as_text(sweep: "Sweep") -> str:
    if not (held := [each for each in sweep.runs if each.holds]):
        return (
            f"{summary_as_text(sweep.runs[-1].summary)}\n"
            f"The SLO held at no rate, down to {sweep.missed_at:g} requests/s."
        )
    nearest = min(held, key=lambda run: abs(run.requests_per_second - sweep.requests_per_second))
    ends = (
        f"It holds at {sweep.held_at:g} requests/s and misses at {sweep.missed_at:g}."
        if sweep.missed_at
        else ""
    )
    return "\n".join(
        [
            summary_as_text(nearest.summary),
            f"Capacity at the SLO: {sweep.requests_per_second:g} requests/s, "
            f"{sweep.tokens_per_second:g} output tokens/s. {ends}".rstrip(),
            *(f"Warning: {each}" for each in sweep.warnings),
        ]
    )


def _readings(slo: "Judgement", summary: "Summary") -> str:
    return ", ".join(
        f"p{slo.percentile:g} {target} {_seconds(slo.seconds[target], summary)} "
        f"(target {_seconds(limit, summary)})"
        for target, limit in slo.targets.items()
    )


def _seconds(value: float | None, summary: "Summary") -> str:
    from setpoint_tuner.slo import format_seconds

    return format_seconds(value) if value is not None else "lost" if summary.failed else "-"
