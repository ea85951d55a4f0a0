"""A checkpoint's own defaults for generating."""

import logging

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.loading.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# Ways of choosing tokens that are the request's to ask for, here as in vLLM. Each has its value when off.
_NOT_APPLIED = {
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "exponential_decay_length_penalty"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
}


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


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    """Older checkpoints keep these in config.json, whose EOS also stands where no other is named."""
    file = "generation_config.json" if checkpoint.has_file("generation_config.json") else "config.json"
    fields = [("eos_token_id", checkpoint.json("config.json").get("eos_token_id"))]
    given = {name: value for name, value in (*fields, *checkpoint.json(file).items()) if value is not None}
    if unused := [name for name, off in _NOT_APPLIED.items() if (given.get(name) or off) != off]:
        logger.warning("%s sets %s, which Transformers applies and we don't.", file, ", ".join(unused))
    try:
        return GenerationConfig.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SettingError(f"{file}: {problem['loc'][0]}: {problem['msg']}") from None
