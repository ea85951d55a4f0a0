"""The supported model families. Each module says how its family departs from the plain Llama decoder."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from pydantic import ValidationError

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.architecture import Architecture


def read_architecture(config: dict[str, Any]) -> Architecture:
    """A family's module is named for its `model_type`, and holds a class `Config`."""
    supported = [module.name for module in iter_modules(__path__)]
    if (model_type := config.get("model_type")) not in supported:
        raise SettingError(f"model_type {model_type!r} is not supported; these are: {', '.join(supported)}")
    if config.get("quantization_config"):
        raise SettingError(
            "quantized checkpoints are not supported; use float32, bfloat16 or float16 weights"
        )
    family: type[Architecture] = import_module(f"{__name__}.{model_type}").Config
    try:
        return family.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SettingError(f"config.json: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
