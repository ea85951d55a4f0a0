"""Qwen2 and 2.5: biases on Q, K and V, and an optional sliding window on the upper layers."""

from setpoint_engine.model.architecture import Architecture


class Config(Architecture):
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None

    @property
    def has_qkv_bias(self) -> bool:
        return True

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None
