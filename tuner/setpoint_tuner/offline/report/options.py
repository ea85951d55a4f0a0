"""A page of a plan's options: cost against latency."""

from setpoint_tuner.estimating.options import Option, Ranking
from setpoint_tuner.offline.report.charts import Axis, Chart, Point, Series, lay_out
from setpoint_tuner.offline.report.templates import render
from setpoint_tuner.slo import Slo, Target, format_seconds

_MOST_DRAWN = 8


def render_options(name: str, slo: Slo, ranking: Ranking) -> str:
    drawn = (_chart(each, slo, ranking.options[:_MOST_DRAWN]) for each in slo.targets or [Target.LATENCY])
    return render(
        "options.html", title=f"{name}: plan", slo=slo, ranking=ranking, charts=list(filter(None, drawn))
    )


def _chart(target: Target, slo: Slo, options: list[Option]) -> Chart | None:
    series = [
        Series(
            option.name,
            f"hue{index}",
            [
                Point(each.cost_per_hour, each.seconds[target], f"{option.name}: {each.replicas} replicas")
                for each in option.curve
                if each.cost_per_hour and each.seconds.get(target)
            ],
        )
        for index, option in enumerate(options)
    ]
    limit = slo.targets.get(target)
    across, up = Axis("Cost an hour", kind="log"), Axis(f"p{slo.percentile:g}", format_seconds, "log")
    return lay_out(target, across, up, series, [(limit, f"SLO {format_seconds(limit)}")] if limit else [])
