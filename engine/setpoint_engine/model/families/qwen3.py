"""Qwen3: an RMS norm on each query and key head, and biases only if asked for."""

from setpoint_engine.model.architecture import Architecture


class Config(Architecture):
    attention_bias: bool

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def has_out_bias(self) -> bool:
        return self.attention_bias

    @property
    def has_head_norms(self) -> bool:
        return True
