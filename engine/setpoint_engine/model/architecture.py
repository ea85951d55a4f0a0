"""The part of config.json that decides what the decoder computes."""

from typing import Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from setpoint_engine.kernels.interface import DecoderShape
from setpoint_engine.model.rope import Rope


class Architecture(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: int = Field(2048, ge=2, le=1 << 24)
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: Literal[False] = False
    # Transformers 4 writes the first two of these, and Transformers 5 the third.
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.shape.num_heads % self.shape.num_kv_heads or self.shape.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim be even")
        return self

    @property
    def shape(self) -> DecoderShape:
        return DecoderShape(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            norm_eps=self.rms_norm_eps,
        )

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def context_length(self) -> int:
        stretch = self.rope.factor if self.rope.rope_type == "linear" else 1
        return int(self.max_position_embeddings * stretch)

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def has_head_norms(self) -> bool:
        return False

    def window(self, layer: int) -> int | None:
        return None
