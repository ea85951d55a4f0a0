"""Loads and drops adapters as vLLM's own routes for that do, without opening those routes to clients."""

import asyncio
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from setpoint_engine.adapter_set import AdapterSet
from setpoint_engine.core.errors import SettingError
from setpoint_vllm.channel import logger


def adapter_set(state: Any) -> AdapterSet[str]:
    """Those of `--lora-modules` are vLLM's own, and stay whatever is wanted."""
    models = getattr(state, "openai_serving_models", None)
    taken = [
        *(each.name for each in getattr(models, "base_model_paths", ())),
        *getattr(models, "lora_requests", ()),
    ]
    return AdapterSet(_Loader(models, state.engine_client.vllm_config), taken, logger)


class _Loader:
    def __init__(self, models: Any, config: Any) -> None:
        self._models = models
        self._config = config

    async def load(self, name: str, source: str) -> str:
        if not self._config.lora_config:
            raise SettingError("this vLLM was started without --enable-lora")
        # Here, since vLLM's worker would download it between two steps.
        folder = await asyncio.to_thread(_fetch, source)
        asked = SimpleNamespace(lora_name=name, lora_path=folder, load_inplace=False, is_3d_lora_weight=False)
        if not isinstance(result := await self._models.load_lora_adapter(asked), str):
            raise SettingError(f"vLLM can't load {source!r}: {result.error.message}")
        return folder

    def drop(self, name: str, loaded: str) -> None:
        """A running request names its adapter to the workers itself, and they evict what goes unused."""
        self._models.lora_requests.pop(name, None)


def _fetch(source: str) -> str:
    folder: str = import_module("vllm.lora.utils").get_adapter_absolute_path(source)
    if not Path(folder, "adapter_config.json").is_file():
        raise SettingError(f"{source!r} is neither a folder nor a hub id with an adapter_config.json")
    return folder
