"""Qwen3: Qwen2 without its biases, and with an RMS norm on each query and key head."""

from pydantic import PositiveInt

from setpoint_engine.model.families import qwen2


class Config(qwen2.Config):
    head_dim: PositiveInt | None = 128

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def has_head_norms(self) -> bool:
        return True
