"""Qwen2 and 2.5: biases on Q, K and V."""

from setpoint_engine.model.architecture import Architecture


class Config(Architecture):
    @property
    def has_qkv_bias(self) -> bool:
        return True
