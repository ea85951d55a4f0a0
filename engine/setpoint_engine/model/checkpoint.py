"""Finds a checkpoint, by folder or hub id, and reads its JSON and safetensors. Never pickle, never code."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor

from setpoint_engine.core.errors import SettingError

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_ADAPTER = "adapter_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_DESCRIPTION_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES, CHAT_TEMPLATE, _ADAPTER]
_WHAT_A_MODEL_IS = "give a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder"


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str  # as safetensors spells it
    shape: list[int]


class Checkpoint:
    """Weights are fetched on first use, so that an unsupported model is refused before a long download."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model = model
        self._on_hub = not Path(model).is_dir()
        if not model.strip() or (self._on_hub and model.startswith(("/", ".", "~"))):
            raise SettingError(f"model {model!r} is not a folder: {_WHAT_A_MODEL_IS}")
        self._revision = revision
        self.folder = self._download(_DESCRIPTION_FILES) if self._on_hub else Path(model)
        self._tensors: dict[str, StoredTensor] = {}
        if self.has_file(_ADAPTER):
            raise SettingError(
                f"model {model!r} has an {_ADAPTER}, and adapters aren't applied: merge it into the weights, "
                "or remove that file if it is merged already"
            )

    def has_file(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def path(self, name: str) -> Path:
        if not self.has_file(name):
            raise SettingError(f"model {self.model!r} has no {name}")
        return self.folder / name

    def text(self, name: str) -> str:
        raw = self.path(name).read_bytes()
        try:
            return raw.decode(json.detect_encoding(raw))  # which knows a BOM, and UTF-16
        except UnicodeDecodeError:
            raise SettingError(f"model {self.model!r}: {name} must be saved as UTF-8") from None

    def json(self, name: str) -> dict[str, Any]:
        text = self.text(name)
        try:
            content = json.loads(text)
        except ValueError as error:
            raise SettingError(f"model {self.model!r}: {name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise SettingError(f"model {self.model!r}: {name} must hold a JSON object")
        return content

    def tensors(self) -> Mapping[str, StoredTensor]:
        if not self._tensors:
            for path in map(self.path, self._fetch_weights()):
                try:
                    with safe_open(path, "pt") as file:
                        for name in file.offset_keys():
                            header = file.get_slice(name)
                            self._tensors[name] = StoredTensor(path, header.get_dtype(), header.get_shape())
                except SafetensorError as error:
                    raise SettingError(f"model {self.model!r}: {path.name} is damaged: {error}") from None
        return self._tensors

    def tensor(self, name: str) -> Tensor:
        # Opened for each tensor, so that the file's pages leave memory as loading goes on.
        with safe_open(self.tensors()[name].file, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _fetch_weights(self) -> list[str]:
        """A single file wins, as in Transformers: an index beside it is left over from an earlier save."""
        if self._fetch(_SINGLE_FILE):
            return [_SINGLE_FILE]
        if not self._fetch(_INDEX):
            raise SettingError(f"model {self.model!r} has no {_SINGLE_FILE}; pickled weights aren't read")
        if not isinstance(index := self.json(_INDEX).get("weight_map"), dict):
            raise SettingError(f"model {self.model!r}: weight_map in {_INDEX} must be a JSON object")
        shards = sorted(set(map(str, index.values())))
        self._fetch(*shards)
        return shards

    def _fetch(self, *names: str) -> bool:
        if self._on_hub:
            self._download(list(names))
        return all(map(self.has_file, names))

    def _download(self, files: list[str]) -> Path:
        try:
            # The snapshot's folder is named for its commit. Pinning that keeps all files from one commit.
            config = Path(hf_hub_download(self.model, "config.json", revision=self._revision))
            self._revision = config.parent.name
            for name in files:
                self._download_if_there(name)
        except hub_errors.GatedRepoError:
            reason = "it is gated: accept its terms on the hub, and set HF_TOKEN"
        except hub_errors.RevisionNotFoundError:
            reason = f"it has no revision {self._revision!r}"
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            reason = f"it doesn't exist, or needs HF_TOKEN: {_WHAT_A_MODEL_IS}"
        except Exception as error:  # the hub's client lets its transport's errors through
            cause = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
            reason = f"the hub didn't serve it ({cause}): {_WHAT_A_MODEL_IS}"
        else:
            return config.parent
        raise SettingError(f"model {self.model!r} can't be loaded, because {reason}")

    def _download_if_there(self, name: str) -> None:
        """Most files are optional. But an outage must not pass for absence, and drop a template or an EOS."""
        if (
            try_to_load_from_cache(self.model, name, revision=self._revision) is None
            and not is_offline_mode()
        ):
            if name.endswith(".safetensors"):
                logger.info("Downloading %s of %s.", name, self.model)
            try:
                hf_hub_download(self.model, name, revision=self._revision)
            except hub_errors.EntryNotFoundError as error:
                # A mirror's plain 404 reaches us as the cause of a different error.
                response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
                if getattr(response, "status_code", None) != 404:
                    raise
