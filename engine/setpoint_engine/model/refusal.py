"""How a model or an adapter is turned down: by the field at fault, and with where else to go."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from setpoint_engine.core.errors import SettingError

Fields = TypeVar("Fields", bound=BaseModel)


def unsupported(reason: str) -> SettingError:
    """For what is sound, but beyond this engine."""
    return SettingError(f"{reason}. To serve it with vLLM, set `runtime: vllm`")


def read_fields(kind: type[Fields], content: Any, where: str) -> Fields:
    """A field that is typed as a Literal or as None lists all that the kernels compute."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        field, rule = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("literal_error", "none_required"):
            raise unsupported(
                f"{where}: {field}: {problem['input']!r:.60} is not supported. {rule}"
            ) from None
        raise SettingError(": ".join(filter(None, (where, field, rule)))) from None
