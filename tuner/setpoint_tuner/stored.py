"""The building blocks of what is stored in a resource's status."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator
from pydantic.alias_generators import to_camel

from setpoint_engine.core.knobs import Knobs


def format_timestamp(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def format_age(seconds: float) -> str:
    """As `kubectl` does."""
    units = (("d", 86400), ("h", 3600), ("m", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("s", 1))
    return f"{max(0, seconds) // size:.0f}{unit}"


def _to_knobs(value: object) -> Knobs:
    if isinstance(value, Knobs):
        return value
    if not isinstance(value, dict):
        raise ValueError("must be an object of knobs")
    return Knobs().updated(value)


StoredKnobs = Annotated[
    Knobs,
    PlainValidator(_to_knobs, json_schema_input_type=dict[str, float]),
    PlainSerializer(Knobs.by_name, return_type=dict[str, int | float]),
]
Timestamp = Annotated[
    float,
    BeforeValidator(lambda time: datetime.fromisoformat(time).timestamp() if isinstance(time, str) else time),
    Field(ge=-1e10, le=1e11),  # so that it can be written as a date
    PlainSerializer(format_timestamp),
]


class Stored(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True
    )
