"""The language model of a Gemma 3 that also has a vision tower, as those from 4B up do."""

from typing import Any

from pydantic import model_validator

from setpoint_engine.model.families import gemma3_text
from setpoint_engine.model.loading.tensors import Spellings


class Config(gemma3_text.Config):
    spellings = Spellings(
        renames=((r"^model\.language_model\.", "model."), (r"^language_model\.", "")),
        unread=(r"^(model\.)?(vision_tower|multi_modal_projector)\.",),
    )

    @model_validator(mode="before")
    @classmethod
    def _take_the_text_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        outer = ("dtype", "quantization_config", "tie_word_embeddings")
        return dict(config["text_config"]) | {
            name: config[name] for name in outer if config.get(name) is not None
        }
