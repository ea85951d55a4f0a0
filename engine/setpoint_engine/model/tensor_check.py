"""Holds a checkpoint's tensors against its config: each one is used, or the checkpoint is refused."""

from collections.abc import Iterator

import torch

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.architecture import Architecture
from setpoint_engine.model.checkpoint import Checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_RUNS_AS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float32}
# Older releases of Transformers saved these, and every release computes them afresh.
_RECOMPUTED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


def check_tensors(checkpoint: Checkpoint, architecture: Architecture) -> None:
    """Reads only the files' headers."""
    stored, model = checkpoint.tensors(), f"model {checkpoint.model!r}"
    unused = {name for name in stored if not name.endswith(_RECOMPUTED)}
    # Either of a tied pair stands for both.
    tied = architecture.tie_word_embeddings and (EMBEDDING in stored or HEAD in stored)
    for name, shape in _expected(architecture):
        if (tensor := stored.get(name)) is None:
            # A Qwen2 saved as a Llama has no output bias, which Transformers then takes as zero.
            if name.endswith("o_proj.bias") or (tied and name in (EMBEDDING, HEAD)):
                continue
            raise SettingError(f"{model} has no tensor {name}")
        if tensor.shape != shape:
            raise SettingError(f"{model}: {name} is {tensor.shape}, but config.json implies {shape}")
        if tensor.dtype not in _RUNS_AS:
            raise SettingError(f"{model}: {name} is {tensor.dtype}, and quantized weights are not supported")
        unused.remove(name)
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise SettingError(
            f"{model} has tensors that config.json has no use for: {min(unused)}{others}. Check its "
            f"model_type, num_hidden_layers ({architecture.num_hidden_layers}) and biases, or remove them"
        )


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    stored = checkpoint.tensors()
    return _RUNS_AS[stored[HEAD if HEAD in stored else EMBEDDING].dtype]


def _expected(architecture: Architecture) -> Iterator[tuple[str, list[int]]]:
    shape = architecture.shape
    hidden, inner = shape.hidden_size, shape.intermediate_size
    queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
    layer = {
        "input_layernorm.weight": [hidden],
        "self_attn.o_proj.weight": [hidden, queries],
        "post_attention_layernorm.weight": [hidden],
        "mlp.gate_proj.weight": [inner, hidden],
        "mlp.up_proj.weight": [inner, hidden],
        "mlp.down_proj.weight": [hidden, inner],
    }
    for projection, rows in {"q": queries, "k": keys, "v": keys}.items():
        layer[f"self_attn.{projection}_proj.weight"] = [rows, hidden]
        if architecture.has_qkv_bias:
            layer[f"self_attn.{projection}_proj.bias"] = [rows]
    if architecture.has_out_bias:
        layer["self_attn.o_proj.bias"] = [hidden]
    if architecture.has_head_norms:
        layer |= {f"self_attn.{of}_norm.weight": [shape.head_dim] for of in "qk"}

    yield EMBEDDING, [shape.vocab_size, hidden]
    for index in range(shape.num_layers):
        yield from ((f"model.layers.{index}.{name}", size) for name, size in layer.items())
    yield "model.norm.weight", [hidden]
    yield HEAD, [shape.vocab_size, hidden]
