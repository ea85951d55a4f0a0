"""Finds a model's config.json: in a file, in a folder, or on the hub."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from setpoint_tuner.estimating import EstimateError
from setpoint_tuner.estimating.architecture import Architecture

_MOST_BYTES = 1 << 22
_CONFIG, _OF_MODELOPT = "config.json", "hf_quant_config.json"


def read_architecture(model: str, revision: str | None = None) -> Architecture:
    path = Path(model).expanduser()
    try:
        path = path / _CONFIG if path.is_dir() else path if path.exists() else _from_the_hub(model, revision)
        config = _read_json(path)
        # NVIDIA's older checkpoints say only there that they are quantized.
        if isinstance(config, dict) and (beside := path.with_name(_OF_MODELOPT)).is_file():
            config = {"quantization_config": _read_json(beside).get("quantization")} | config
        return Architecture.of(config)
    except OSError as error:
        raise EstimateError(f"{error.filename}: {error.strerror}") from None
    except (EstimateError, AttributeError) as error:
        raise EstimateError(f"{model}: {error}") from None


def _read_json(path: Path) -> Any:
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise EstimateError(f"{path.name} must be at most {_MOST_BYTES >> 20} MiB")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise EstimateError(f"{path.name} isn't JSON: {error}") from None


def _from_the_hub(model: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        config = Path(hf_hub_download(model, _CONFIG, revision=revision))
        with suppress(EntryNotFoundError):
            hf_hub_download(model, _OF_MODELOPT, revision=config.parent.name)
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise EstimateError(
            f"it is no file or folder, and the hub didn't give its {_CONFIG} ({type(error).__name__})."
            " For a gated model set HF_TOKEN, or give that file with --config"
        ) from None
    return config
