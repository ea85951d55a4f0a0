"""The estimate for an engine that is running, where its model and its GPU are ones that can be estimated."""

import json
from functools import lru_cache

from setpoint_engine.core.config import Hardware
from setpoint_tuner.estimating import EstimateError, Precision
from setpoint_tuner.estimating.architecture import Architecture
from setpoint_tuner.estimating.gpus import gpu_of_device
from setpoint_tuner.estimating.profile import fitted, precision_of
from setpoint_tuner.estimating.shard import Shard
from setpoint_tuner.estimating.steps import cost_of
from setpoint_tuner.twin.cost import CostModel


@lru_cache(256)
def prior_for(hardware: Hardware | None) -> CostModel | None:
    if not (hardware and (gpu := gpu_of_device(hardware.device))):
        return None
    try:
        model = Architecture.of(json.loads(hardware.model_config))
        # With a quantized checkpoint, vLLM's name for the method only repeats what its config says.
        is_online = hardware.quantization and not model.quantization
        weights = precision_of(model, gpu, Precision(hardware.quantization or "") if is_online else None)
        shard = Shard(
            model, gpu, hardware.tensor_parallel_size, weights, model.cache_precision(hardware.kv_cache_dtype)
        )
    except (EstimateError, ValueError):
        return None
    return cost_of(shard, fitted().overheads)
