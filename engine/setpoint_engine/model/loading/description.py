"""What a checkpoint's config and tokenizer files mean. Transformers defines that, so it is asked."""

import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from setpoint_engine.core.errors import SettingError
from setpoint_engine.model.loading import transformers_reader
from setpoint_engine.model.loading.checkpoint import CHAT_TEMPLATE, TOKENIZER_FILES, Checkpoint

logger = logging.getLogger(__name__)

# Each sends Transformers to a file that we don't fetch.
_REDIRECTIONS = ("configuration_files", "fast_tokenizer_files", "transformers_weights")


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]  # with its defaults filled in, and old spellings made new
    tokenizer: str  # serialised, as its class has rebuilt it
    splits_special_tokens: bool
    special_tokens: dict[str, str]
    eos_token_id: int | None
    chat_template: str | None
    tool_chat_template: str | None  # for requests with tools, if they have one of their own


def describe(checkpoint: Checkpoint) -> Description:
    checkpoint.path("tokenizer.json")  # without one, Transformers would make up an empty vocabulary
    with TemporaryDirectory(prefix="setpoint-model-") as folder:
        _copy_as_utf8(checkpoint, Path(folder))
        # Importing Transformers keeps about 100 MiB for good, which the KV cache would lose.
        read = (
            transformers_reader.read if "transformers" in sys.modules else transformers_reader.read_in_a_child
        )
        fields = read(folder, checkpoint.model)
    if "problem" in fields:
        raise SettingError(f"model {checkpoint.model!r}: {fields['problem']}")
    return Description(**fields)


def _copy_as_utf8(checkpoint: Checkpoint, folder: Path) -> None:
    """Transformers can't read the BOM or the UTF-16 that editors on Windows write."""
    for name in filter(checkpoint.has_file, ("config.json", *TOKENIZER_FILES)):
        content = checkpoint.json(name)
        for field in filter(content.get, _REDIRECTIONS):
            raise SettingError(f"model {checkpoint.model!r}: {name}: {field} is not supported")
        if name.endswith("config.json") and content.get("auto_map"):
            logger.warning("%s has an auto_map, whose code isn't run. Built-in classes are used.", name)
        (folder / name).write_text(json.dumps(content, ensure_ascii=False), "utf-8", "backslashreplace")
    if checkpoint.has_file(CHAT_TEMPLATE):
        (folder / CHAT_TEMPLATE).write_text(checkpoint.text(CHAT_TEMPLATE), "utf-8")
