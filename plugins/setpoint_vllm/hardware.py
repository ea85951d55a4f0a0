"""Describes the model and the GPU, for the tuner's first estimate."""

import json
from importlib import import_module
from typing import Any

from setpoint_engine.core.config import Hardware

_LISTS = ("layer_types", "mlp_only_layers")
_OF_QUANTIZATION = ("quant_method", "quant_algo", "format")


def hardware_of(config: Any) -> Hardware | None:
    """None where steps aren't as estimates take them to be."""
    try:
        current_platform = import_module("vllm.platforms").current_platform
        model, ranks = config.model_config, config.parallel_config
        is_divided = ranks.pipeline_parallel_size > 1 or ranks.data_parallel_size > 1
        if is_divided or config.speculative_config or model.enforce_eager or not current_platform.is_cuda():
            return None
        return Hardware(
            current_platform.get_device_name(),  # from NVML, so that CUDA isn't started in this process
            ranks.tensor_parallel_size,
            model.quantization,
            config.cache_config.cache_dtype,
            json.dumps(_shape_in(model.hf_text_config.to_dict())),
        )
    except Exception:  # the tuner does without, and the knobs mustn't be lost for it
        return None


def _shape_in(fields: dict[str, Any]) -> dict[str, Any]:
    shape = {name: each for name, each in fields.items() if isinstance(each, int) or name in _LISTS}
    quantization = {
        k: v for k, v in (fields.get("quantization_config") or {}).items() if k in _OF_QUANTIZATION
    }
    return shape | {"model_type": fields["model_type"], "quantization_config": quantization}
