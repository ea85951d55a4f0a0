"""Current models on GPUs, as estimated profiles named like qwen3-32b-2xh100 or llama3.3-70b-4xh100-fp8."""

import re
from dataclasses import replace

from setpoint_tuner.estimating import Precision
from setpoint_tuner.estimating.architecture import Architecture
from setpoint_tuner.estimating.gpus import measured_gpus
from setpoint_tuner.estimating.profile import estimate, precision_of
from setpoint_tuner.estimating.shard import Shard


def _shape(kind, layers, hidden, inner, heads, kv_heads, words, longest, **more):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": words,
        "max_position_embeddings": longest,
    } | more


CONFIGS = {  # as their makers publish them
    "llama3.1-8b": _shape("llama", 32, 4096, 14336, 32, 8, 128256, 131072),
    "llama3.3-70b": _shape("llama", 80, 8192, 28672, 64, 8, 128256, 131072),
    "qwen3-32b": _shape("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960, head_dim=128),
    "gpt-oss-120b": _shape("gpt_oss", 36, 2880, 2880, 64, 8, 201088, 131072, head_dim=64, sliding_window=128)
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}},
}
_NAME = re.compile(f"({'|'.join(map(re.escape, CONFIGS))})-([1248])x([a-z0-9]+)(?:-(fp8))?")


def is_estimated(name):
    return bool((parts := _NAME.fullmatch(name)) and parts[3] in measured_gpus())


def estimated(name):
    """As a vLLM at its defaults. It reports no hardware, or the tuner's prior would be the truth itself."""
    model, ranks, gpu, quantization = _NAME.fullmatch(name).groups()
    shape, gpu = Architecture.of(CONFIGS[model]), measured_gpus()[gpu]
    weights = precision_of(shape, gpu, quantization and Precision(quantization))
    profile = estimate(model, Shard(shape, gpu, int(ranks), weights))
    memory = profile.config.memory.set_aside_for(profile.config.capacity.in_full(profile.memory_share))
    return profile.model_copy(update={"config": replace(profile.config, memory=memory)})
