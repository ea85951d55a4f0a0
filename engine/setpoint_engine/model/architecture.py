"""What all families share: the config's common fields, and the frame that a family's layers go in."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from setpoint_engine.core.errors import SettingError
from setpoint_engine.kernels.interface import DecoderShape
from setpoint_engine.kernels.operations import Operation, Program
from setpoint_engine.kernels.ranks import ALONE, Ranks
from setpoint_engine.model.loading.checkpoint import Checkpoint
from setpoint_engine.model.loading.quantized import find_format
from setpoint_engine.model.loading.tensors import Spellings, Tensors
from setpoint_engine.model.loading.weights import Reader
from setpoint_engine.model.rope import Rope, RotationTables


class Architecture(BaseModel):
    """A config, once Transformers has filled it in. A family adds its own fields, and writes `layer`."""

    spellings: ClassVar[Spellings] = Spellings()
    has_one_kind_of_layer: ClassVar[bool] = False  # Transformers gives each the window, whatever its type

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
    quantization_config: dict[str, Any] | None = None
    # Transformers obeys these too. The kernels compute only the values that are listed.
    hidden_act: Literal["silu", "swish"] = "silu"
    mlp_bias: Literal[False] = False
    is_causal: Literal[True] = True
    attention_chunk_size: None = None
    num_kv_shared_layers: Literal[0] | None = None
    per_layer_config: None = None

    @abstractmethod
    def layer(self, index: int, read: Reader) -> Iterator[Operation]:
        """One layer's operations, in order. `read` is under that layer's name."""

    def program(self, read: Reader) -> Program:
        embedding, head = read.embedding_and_head(tied=self.tie_word_embeddings)
        layers = (
            self.layer(index, read.under(f"model.layers.{index}")) for index in range(self.num_hidden_layers)
        )
        operations = [operation for layer in layers for operation in layer]
        return Program(read.dtype, embedding, operations, read.norm("model.norm").weight, head)

    def read(
        self, checkpoint: Checkpoint, dtype: torch.dtype, positions: int, ranks: Ranks = ALONE
    ) -> Program:
        """Checks every tensor against the config. Matrices stay in their files until the kernels ask."""
        shape, tensors = self.shape, Tensors(checkpoint, self.spellings)
        tables = RotationTables(
            head_dim=shape.head_dim, positions=positions, stated=self.max_position_embeddings
        )
        program = self.program(
            Reader(tensors, find_format(self.quantization_config), tables, shape, dtype, ranks)
        )
        tensors.check_all_used(self.num_hidden_layers)
        return program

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
        if (
            self.has_one_kind_of_layer
            and self.sliding_window
            and "full_attention" in (self.layer_types or ())
        ):
            raise ValueError(
                "layer_types has full layers, but this family's sliding_window is on every layer"
            )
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
        return self.rope_parameters.reach(self.max_position_embeddings)

    def window(self, layer: int) -> int | None:
        slides = self.layer_types is None or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    def check_length(self, max_model_len: int) -> None:
        if max_model_len > self.context_length:
            raise SettingError(
                f"maxModelLen (--max-model-len) must be from 2 to {self.context_length} "
                f"for this model, not {max_model_len}"
            )

    def check_no_window(self, max_model_len: int, family: str) -> None:
        """There Transformers ignores a window in the prompt, yet its cache forgets what is behind one."""
        window = max(self.window(layer) or 0 for layer in range(self.num_hidden_layers))
        if 0 < window < max_model_len:
            raise SettingError(
                f"config.json: a {family} has no sliding_window. Remove it, use a model_type that has one, "
                f"such as mistral, or set maxModelLen (--max-model-len) to at most {window}"
            )


class MixtureArchitecture(Architecture):
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError(f"num_experts_per_tok must be at most the {self.num_local_experts} experts")
        return self

    @property
    def expert_size(self) -> int:
        return self.intermediate_size

    @property
    def shape(self) -> DecoderShape:
        experts, per_token = self.num_local_experts, self.num_experts_per_tok
        return replace(
            super().shape, experts=experts, experts_per_token=per_token, expert_size=self.expert_size
        )
