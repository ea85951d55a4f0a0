"""Which commit of the hub a vLLM has loaded."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any


def loaded_commit(model_config: Any) -> str | None:
    """By where its config lies in the hub's cache. None for a folder, and for a model from elsewhere."""
    model, revision = model_config.model, model_config.revision
    if Path(model).exists() or os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        return None
    try:
        path = import_module("huggingface_hub").try_to_load_from_cache(
            model, "config.json", revision=getattr(revision, "resolved", revision)
        )
    except ValueError:  # it is no id on the hub
        return None
    return Path(path).parent.name if isinstance(path, str) else None
