"""A flag for each row of the table of knobs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from typer import Option

from setpoint_engine.core.knobs import Knob

Command = TypeVar("Command", bound=Callable[..., None])

# vLLM's own name for the chunk, in which 0 means no limit.
_VLLMS_CHUNK = "--long-prefill-token-threshold"


def flag_of(knob: Knob) -> str:
    return f"--{knob.attribute.replace('_', '-')}"


def with_knob_flags(*, before: str) -> Callable[[Command], Command]:
    """For a command that takes them as `**keywords`. Its help lists them before that parameter."""

    def decorate(command: Command) -> Command:
        own = [
            each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD
        ]
        place = [each.name for each in own].index(before)
        parameters = [*own[:place], *map(_parameter, Knob), *own[place:]]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def knobs_in(flags: Mapping[str, float | None]) -> dict[Knob, float | None]:
    """Those that were given."""
    given = {knob: flags[knob.attribute] for knob in Knob if flags.get(knob.attribute) is not None}
    if given.get(Knob.CHUNK) == 0:
        given[Knob.CHUNK] = given.get(Knob.BUDGET, Knob.BUDGET.default)
    return given


def _parameter(knob: Knob) -> inspect.Parameter:
    names, least, remark = [flag_of(knob)], knob.least, "" if knob.least else "; 0 is off"
    if knob is Knob.CHUNK:
        names, least, remark = [*names, _VLLMS_CHUNK], 0, "; 0 for the whole budget"
    option = Option(
        *names,
        min=least if knob.whole else None,
        help=f"{knob.meaning}{remark if knob.whole else ', above 0 and up to 1'}.",
        show_default=str(knob.default),
    )
    kind: Any = int | None if knob.whole else float | None
    return inspect.Parameter(
        knob.attribute,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=None,
        annotation=Annotated[kind, option],
    )
