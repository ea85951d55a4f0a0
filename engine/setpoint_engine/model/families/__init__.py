"""The supported model families. Each module says how its family departs from the plain Llama decoder."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from pydantic import ValidationError

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.architecture import Architecture

# Transformers renames a Mistral that has `layer_types`.
_OTHER_NAMES = {"ministral": "mistral"}


def find_family(config: dict[str, Any]) -> type[Architecture]:
    """A family's module is named for its `model_type`, and holds a class `Config`."""
    supported, model_type = [module.name for module in iter_modules(__path__)], config.get("model_type")
    if (name := _OTHER_NAMES.get(str(model_type), model_type)) not in supported:
        raise SettingError(f"model_type {model_type!r} is not supported; these are: {', '.join(supported)}")
    if config.get("quantization_config"):
        raise SettingError(
            "quantized checkpoints are not supported (config.json has a quantization_config); "
            "use float32, bfloat16 or float16 weights"
        )
    family: type[Architecture] = import_module(f"{__name__}.{name}").Config
    return family


def read_architecture(config: dict[str, Any]) -> Architecture:
    try:
        return find_family(config).model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        field, rule = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("literal_error", "none_required"):
            rule = f"{problem['input']!r:.60} is not supported. {rule}"
        raise SettingError(": ".join(filter(None, ("config.json", field, rule)))) from None
