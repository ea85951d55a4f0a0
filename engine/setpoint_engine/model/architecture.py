"""The part of a config that decides what the decoder computes, once Transformers has filled it in."""

from typing import Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.interface import DecoderShape
from setpoint_engine.model.rope import Rope


class Architecture(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt | None = None
    max_position_embeddings: int = Field(ge=2, le=1 << 24)
    rms_norm_eps: PositiveFloat
    tie_word_embeddings: bool
    rope_parameters: Rope
    sliding_window: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    dtype: str | None = None
    # Transformers obeys these too. The kernels compute only the values that are listed.
    hidden_act: Literal["silu", "swish"]
    mlp_bias: Literal[False] = False
    is_causal: Literal[True] = True
    attention_chunk_size: None = None
    num_kv_shared_layers: Literal[0] | None = None
    per_layer_config: None = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.shape.num_heads % self.shape.num_kv_heads or self.shape.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim be even")
        return self

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if "sliding_attention" in (self.layer_types or ()) and not self.sliding_window:
            raise ValueError("layer_types has sliding layers, but sliding_window is unset or turned off")
        return self

    @property
    def shape(self) -> DecoderShape:
        return DecoderShape(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            norm_eps=self.rms_norm_eps,
        )

    @property
    def context_length(self) -> int:
        stretch = self.rope_parameters.factor if self.rope_parameters.rope_type == "linear" else 1
        return int(self.max_position_embeddings * stretch)

    @property
    def has_qkv_bias(self) -> bool:
        return False

    @property
    def has_out_bias(self) -> bool:
        return False

    @property
    def has_head_norms(self) -> bool:
        return False

    def window(self, layer: int) -> int | None:
        slides = self.layer_types is None or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    def check_length(self, max_model_len: int) -> None:
        if max_model_len > self.context_length:
            raise SettingError(
                f"maxModelLen (--max-model-len) must be from 2 to {self.context_length} "
                f"for this model, not {max_model_len}"
            )
