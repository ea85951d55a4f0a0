"""Fills in the pages. Every value is escaped."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from setpoint_tuner.offline.report import charts
from setpoint_tuner.slo import format_seconds
from setpoint_tuner.stored import format_age, format_timestamp


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"seconds": format_seconds, "timestamp": format_timestamp, "age": format_age}
    environment.globals["frame"] = charts
    return environment.get_template(template).render(values)
