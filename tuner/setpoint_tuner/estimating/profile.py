"""A shard as a profile, with the error that was measured for its kind of model."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from setpoint_engine.core.config import Runtime, SchedulerConfig
from setpoint_engine.core.knobs import Capacity
from setpoint_engine.core.memory import MemoryPlan
from setpoint_tuner.estimating import EstimateError, Precision
from setpoint_tuner.estimating.architecture import Architecture
from setpoint_tuner.estimating.gpus import Gpu
from setpoint_tuner.estimating.shard import Shard
from setpoint_tuner.estimating.steps import LARGEST_STEP, MOST_DECODES, Overheads, cost_of
from setpoint_tuner.profiles import EstimateRange, Profile

FITTED = Path(__file__).with_name("serving.json")
GIB = 1 << 30
MEMORY_SHARE, _BLOCK_SIZE = 0.92, 16  # vLLM's defaults
_CUDA_BYTES, _NCCL_BYTES = GIB // 2, 2 * GIB // 5
_SAMPLER_BYTES = 36  # for each word of each sequence: vLLM sets aside room to sort the logits
_SOURCE = "Estimated from kernel timings and serving results of NVIDIA's AIConfigurator (Apache-2.0)."


@dataclass(frozen=True)
class Fitted:
    overheads: Overheads
    dense: EstimateRange
    with_experts: EstimateRange


@cache
def fitted() -> Fitted:
    return TypeAdapter(Fitted).validate_json(FITTED.read_bytes())


def error_of(model: Architecture) -> EstimateRange:
    return fitted().with_experts if model.expert_layers else fitted().dense


def precision_of(model: Architecture, gpu: Gpu, quantization: Precision | None = None) -> Precision:
    stored = model.checkpoint_precision
    if quantization and stored not in (quantization, Precision.BFLOAT16):
        raise EstimateError(f"the checkpoint is quantized as {stored} already, so it can't be {quantization}")
    if (wanted := quantization or stored) is Precision.NVFP4 and wanted not in gpu.rated.teraflops:
        raise EstimateError(
            f"nvfp4 is modelled only on GPUs that compute in it, and {gpu.rated.name} doesn't"
        )
    return wanted


def default_capacity(gpu: Gpu) -> Capacity:
    """As vLLM chooses it."""
    memory = gpu.rated.memory_gib
    if memory < 70 or "a100" in gpu.rated.name.lower():
        return Capacity(256, 2048)
    return Capacity(1024, 16384 if memory >= 160 else 8192)


def config_of(shard: Shard) -> SchedulerConfig:
    """Its memory is that of one GPU, since each holds a part of every block."""
    model, windowed = shard.model, shard.model.windowed_layers
    memory = MemoryPlan(
        total_bytes=int(shard.gpu.rated.memory_gib * GIB),
        fixed_bytes=int(shard.weight_bytes) + _CUDA_BYTES + _NCCL_BYTES * (shard.ranks > 1),
        bytes_per_step_token=int(shard.activation_bytes_per_token),
        bytes_per_sequence=_SAMPLER_BYTES * model.vocab_size,
        bytes_per_block=int(_BLOCK_SIZE * shard.kv_bytes_per_token),
        block_size=_BLOCK_SIZE,
    )
    return SchedulerConfig(
        memory,
        model.max_position_embeddings,
        default_capacity(shard.gpu),
        runtime=Runtime.VLLM,
        schedules_ahead=True,
        chunks_lone_prompts=False,
        window=model.sliding_window if windowed else None,
        windowed_share=windowed / model.num_hidden_layers if windowed else 1,
        experts=model.experts if model.expert_layers else 0,
        experts_per_token=model.num_experts_per_tok if model.expert_layers else 0,
    )


def check_fits(shard: Shard) -> None:
    usable = MEMORY_SHARE * shard.gpu.rated.memory_gib
    if (needed := config_of(shard).memory.fixed_bytes / GIB) >= usable:
        raise EstimateError(f"its weights need {needed:,.1f} GiB on each GPU, which has {usable:.1f} to use")


def estimate(name: str, shard: Shard) -> Profile:
    check_fits(shard)
    cache = f", with a KV cache in {shard.cache}" if shard.cache is not Precision.BFLOAT16 else ""
    return Profile(
        model=name,
        hardware=f"{shard.ranks} x {shard.gpu.rated.name} in {shard.weights}{cache}",
        measured=False,
        source=_SOURCE,
        largest_step=LARGEST_STEP,
        most_decodes=MOST_DECODES,
        memory_share=MEMORY_SHARE,
        cost=cost_of(shard, fitted().overheads),
        config=config_of(shard),
        error=replace(error_of(shard.model), borrowed_from=shard.gpu.like),
    )
