"""`engine.speculative`: where drafts come from."""

import json
from typing import Self

from pydantic import ConfigDict, model_validator

from setpoint_engine.core.speculation import Method
from setpoint_operator.spec.adapters import FolderOrId
from setpoint_operator.spec.rules import cel
from setpoint_operator.spec.section import Section

_MODEL_IS_FOR_DRAFT = "method draft needs a model, and method ngram takes none"


class SpeculativeSpec(Section):
    model_config = ConfigDict(
        json_schema_extra=cel(("(self.method == 'draft') == has(self.model)", _MODEL_IS_FOR_DRAFT))
    )

    method: Method
    """ngram looks the last tokens up in the prompt and the output. draft runs a smaller model."""
    model: FolderOrId | None = None
    """The draft model, with the same vocabulary: a Hugging Face id, or a folder that the engine can read."""

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if (self.method is Method.DRAFT) != bool(self.model):
            raise ValueError(_MODEL_IS_FOR_DRAFT)
        return self

    def as_config(self, **more: object) -> str:
        """For `--speculative-config`, in the words that both engines read."""
        source = {"method": "draft_model", "model": self.model} if self.model else {"method": "ngram"}
        return json.dumps(source | more)
