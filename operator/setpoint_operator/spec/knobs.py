"""The fields that the table of knobs gives: a starting value and bounds for each row."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, create_model

from setpoint_engine.core.knobs import Knob
from setpoint_operator.spec.section import Count, Section, Share
from setpoint_tuner.policy import DEFAULT_MOST_MEMORY

_ENDS = {
    "min": "The least that the tuner may choose.",
    "max": "The most that the tuner may choose. Equal to min, it pins the knob.",
}


def _type_of(knob: Knob) -> Any:
    if not knob.whole:
        return Share
    if isinstance(knob.most, str):
        return Count
    return Annotated[int, Field(ge=knob.least, le=knob.most, strict=True)]


def _section(name: str, fields: dict[str, Any]) -> Any:
    return create_model(name, __base__=Section, __module__=__name__, **fields)


def _range(name: str, kind: Any) -> Any:
    return _section(name, {end: (kind | None, Field(None, description=text)) for end, text in _ENDS.items()})


CountRange, ShareRange = _range("CountRange", Count), _range("ShareRange", Share)


def _starting_value(knob: Knob) -> tuple[Any, Any]:
    meaning = f"{knob.meaning[0].lower()}{knob.meaning[1:]}{'' if knob.least else '; 0 is off'}"
    default = f"{knob.default}{f', or {knob.at_most} if that is less' if knob.at_most else ''}"
    needs = f" It needs engine.{knob.needs}." if knob.needs else ""
    text = f"Starting value: {meaning}. By default {default}.{needs}"
    return _type_of(knob) | None, Field(None, description=text)


def _bounds(knob: Knob) -> tuple[Any, Any]:
    kind = {Count: CountRange, Share: ShareRange}.get(_type_of(knob)) or _range(knob.label, _type_of(knob))
    most = "the engine's capacity" if isinstance(knob.most, str) else knob.most
    span = f"{knob.least} to {most}" if knob.whole else f"what the model needs up to {DEFAULT_MOST_MEMORY}"
    # With no default, the API server adds nothing to a resource that doesn't have the knob.
    default = None if knob.needs else kind()
    return kind | None if knob.needs else kind, Field(default, description=f"By default, from {span}.")


if TYPE_CHECKING:
    StartingKnobs = Section
    Bounds = Section
    TunerBounds = Section
else:
    StartingKnobs = _section("StartingKnobs", {knob.attribute: _starting_value(knob) for knob in Knob})
    Bounds = _section("Bounds", {knob.attribute: _bounds(knob) for knob in Knob})
    TunerBounds = _section(
        "TunerBounds", {knob.attribute: _bounds(knob) for knob in (Knob.SEQUENCES, Knob.BUDGET, Knob.CHUNK)}
    )
