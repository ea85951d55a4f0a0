"""The supported model families. Each module writes its family's layer once, as a list of operations."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.refusal import read_fields, unsupported

# Transformers renames a Mistral that has `layer_types`.
_OTHER_NAMES = {"ministral": "mistral"}


def find_family(config: dict[str, Any]) -> type[Architecture]:
    """A family's module is named for its `model_type`, and holds a class `Config`."""
    supported, model_type = [module.name for module in iter_modules(__path__)], config.get("model_type")
    if (name := _OTHER_NAMES.get(str(model_type), model_type)) not in supported:
        raise unsupported(f"model_type {model_type!r} is not supported; these are: {', '.join(supported)}")
    family: type[Architecture] = import_module(f"{__name__}.{name}").Config
    return family


def read_architecture(config: dict[str, Any]) -> Architecture:
    return read_fields(find_family(config), config, "config.json")
