"""The shape of a model, read from the fields of its config.json."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from setpoint_tuner.estimating import EstimateError, Precision

# Decoders with grouped-query attention and gated feed-forward layers.
DENSE = ("gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3")
WITH_EXPERTS = ("glm4_moe", "gpt_oss", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")
_PRECISION_BY_FORMAT = {
    "fp8": Precision.FP8,
    "fbgemm_fp8": Precision.FP8,
    "float-quantized": Precision.FP8,
    "nvfp4": Precision.NVFP4,
    "nvfp4-pack-quantized": Precision.NVFP4,
    "mxfp4": Precision.MXFP4,
}
_FP8_CACHES, _WIDE_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2"), ("auto", "bfloat16", "float16")
# A checkpoint with a vision tower leaves these out of its `text_config`, and Transformers supplies them.
_GEMMA3_DEFAULTS = {
    "model_type": "gemma3_text",
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
Size = Annotated[int, Field(ge=1, le=1 << 24)]
Count = Annotated[int, Field(ge=0, le=1 << 24)]


class Architecture(BaseModel, frozen=True):
    model_type: str
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Field(ge=1, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    vocab_size: Size
    max_position_embeddings: Size
    tie_word_embeddings: bool | None = None
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}

    sliding_window: Count | None = None
    use_sliding_window: bool | None = None
    max_window_layers: Count = 0
    sliding_window_pattern: Size | None = None
    layer_types: list[str] | None = None

    experts: Count = Field(
        0, validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: Count = 0
    n_shared_experts: Count = 0
    first_k_dense_replace: Count = 0
    mlp_only_layers: list[int] = []
    decoder_sparse_step: Size = 1

    quantization: dict[str, Any] = Field(
        {}, validation_alias=AliasChoices("quantization_config", "compression_config")
    )

    @classmethod
    def of(cls, config: object) -> Self:
        if not isinstance(config, Mapping) or not isinstance(kind := config.get("model_type"), str):
            raise EstimateError("it has no model_type, so it isn't a model's config.json")
        if kind == "gemma3" and isinstance(text := config.get("text_config"), Mapping):
            return cls.of({**config, **_GEMMA3_DEFAULTS, **text, "text_config": None})
        if kind not in DENSE + WITH_EXPERTS:
            classes = config.get("architectures")
            named = f"{kind} ({classes[0]})" if isinstance(classes, list) and classes else kind
            raise EstimateError(
                f"the architecture {named[:200]} isn't modelled. These are: "
                f"{', '.join(DENSE + WITH_EXPERTS)}. Measure any other on its GPU, with "
                "`setpoint profile MODEL --runtime vllm`"
            )
        try:
            model = cls.model_validate({name: value for name, value in config.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise EstimateError(f"{problem['loc'][0]}: {problem['msg']}") from None
        if kind in WITH_EXPERTS and not 0 < model.num_experts_per_tok <= model.experts:
            raise EstimateError("num_experts_per_tok must be from 1 to the number of experts")
        if model.head_size < 1:
            raise EstimateError("hidden_size must be at least num_attention_heads")
        return model

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def shares_embeddings(self) -> bool:
        is_gemma = self.model_type.startswith("gemma")
        return is_gemma if self.tie_word_embeddings is None else self.tie_word_embeddings

    @property
    def longest_context(self) -> int:
        """That some vLLM would start with. Most kinds of RoPE scaling are already in the stated length."""
        rope, stated = self.rope_scaling or self.rope_parameters, self.max_position_embeddings
        factor, original = rope.get("factor"), rope.get("original_max_position_embeddings")
        if not isinstance(factor, int | float) or self.model_type == "gemma3_text":
            return stated
        match rope.get("rope_type", rope.get("type")):
            case "linear" | "dynamic":
                return max(stated, int(stated * factor))
            case "yarn":
                return max(stated, int((original if isinstance(original, int) else stated) * factor))
        return stated

    @property
    def windowed_layers(self) -> int:
        layers, kind = self.num_hidden_layers, self.model_type
        if not self.sliding_window or self.sliding_window >= self.max_position_embeddings:
            return 0
        if self.layer_types:
            return min(layers, self.layer_types.count("sliding_attention"))
        if kind.startswith("qwen"):
            return max(0, layers - self.max_window_layers) if self.use_sliding_window else 0
        full_every = self.sliding_window_pattern or {"gemma2": 2, "gemma3_text": 6, "gpt_oss": 2}.get(kind)
        return layers - layers // full_every if full_every else layers

    @property
    def expert_layers(self) -> int:
        layers = range(self.first_k_dense_replace, self.num_hidden_layers)
        sparse = (each for each in layers if (each + 1) % self.decoder_sparse_step == 0)
        return len(set(sparse) - set(self.mlp_only_layers)) if self.model_type in WITH_EXPERTS else 0

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def shared_expert_size(self) -> int:
        return self.shared_expert_intermediate_size or self.n_shared_experts * self.expert_size

    @property
    def checkpoint_precision(self) -> Precision:
        if not (settings := self.quantization):
            return Precision.BFLOAT16
        names = [str(settings[key]) for key in ("quant_method", "quant_algo", "format") if settings.get(key)]
        for name in names:
            if precision := _PRECISION_BY_FORMAT.get(name.lower()):
                return precision
        groups = settings.get("config_groups")
        if isinstance(groups, Mapping) and groups and all(map(_has_fp8_weights, groups.values())):
            return Precision.FP8
        raise EstimateError(
            f"weights quantized as {' '.join(names)[:200] or 'an unnamed format'} aren't modelled, for want"
            " of public timings. These are: fp8, nvfp4 and mxfp4"
        )

    def cache_precision(self, dtype: str) -> Precision:
        """Under that value of vLLM's --kv-cache-dtype. With `auto`, the checkpoint may choose."""
        chosen = self.quantization.get("kv_cache_scheme") or self.quantization.get("kv_cache_quant_algo")
        if dtype in _FP8_CACHES or (dtype == "auto" and _is_fp8(chosen)):
            return Precision.FP8
        if dtype in _WIDE_CACHES:
            return Precision.BFLOAT16
        raise EstimateError(f"a KV cache in {dtype[:40]} isn't modelled; give auto or fp8")


def _has_fp8_weights(group: object) -> bool:
    return isinstance(group, Mapping) and _is_fp8(group.get("weights"))


def _is_fp8(scheme: object) -> bool:
    if isinstance(scheme, Mapping):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme).lower() == "fp8"
