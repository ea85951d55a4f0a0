"""A checkpoint's own defaults for generating."""

from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from setpoint_engine.core.errors import SettingError


class GenerationConfig(BaseModel, allow_inf_nan=False):
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = 0
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    max_new_tokens: PositiveInt | None = None
    eos_token_id: int | list[int] = []

    @property
    def eos_token_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id


def read_generation_config(generation: dict[str, Any], config: dict[str, Any]) -> GenerationConfig:
    """From generation_config.json. Where that names no EOS, config.json's stands."""
    fields = [("eos_token_id", config.get("eos_token_id")), *generation.items()]
    try:
        return GenerationConfig.model_validate({name: value for name, value in fields if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise SettingError(f"generation_config.json: {problem['loc'][0]}: {problem['msg']}") from None
