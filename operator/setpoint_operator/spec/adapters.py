"""`spec.adapters`: LoRA adapters, which engines load and drop while they run."""

from typing import Annotated

from setpoint_operator.spec.rules import matching, named_items, shaped
from setpoint_operator.spec.section import Section

_FOLDER_OR_ID = r"[^\x00-\x1f:]+"
ModelName = Annotated[
    str, shaped("[!-~]+", longest=256), matching("[!-~]+", "must be printable ASCII, with no spaces")
]
FolderOrId = Annotated[
    str, shaped(_FOLDER_OR_ID, longest=512), matching(_FOLDER_OR_ID, "must be a Hugging Face id or a folder")
]


class AdapterSpec(Section):
    name: ModelName
    """What a request gives as its model."""
    model: FolderOrId
    """A PEFT adapter: a Hugging Face id, or a folder that the engine can read."""


Adapters = Annotated[list[AdapterSpec], *named_items(most=64)]
