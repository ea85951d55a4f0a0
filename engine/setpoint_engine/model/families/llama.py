"""Llama 2 and 3.x, and models in their shape such as SmolLM2."""

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.architecture import Architecture


class Config(Architecture):
    attention_bias: bool

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def has_out_bias(self) -> bool:
        return self.attention_bias

    def check_length(self, max_model_len: int) -> None:
        super().check_length(max_model_len)
        # Transformers' Llama ignores a window in the prompt, yet its cache forgets what is behind one.
        window = max(self.window(layer) or 0 for layer in range(self.num_hidden_layers))
        if 0 < window < max_model_len:
            raise SettingError(
                "config.json: a Llama has no sliding_window. Remove it, make model_type mistral, "
                f"or set maxModelLen (--max-model-len) to at most {window}"
            )
