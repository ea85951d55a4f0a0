"""Finds a checkpoint, by folder or hub id, and reads its JSON and safetensors. Never pickle, never code."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import errors as hub_errors
from huggingface_hub import file_exists, hf_hub_download, is_offline_mode, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor

from setpoint_engine.core.errors import SettingError

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str  # as safetensors spells it
    shape: list[int]


class Files:
    """Weights are fetched on first use, so that what is unsupported is refused before a long download."""

    noun: ClassVar[str]
    advice: ClassVar[str]
    described_by: ClassVar[list[str]]  # the first must be there
    weights_file: ClassVar[str]

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model = model
        self.label = f"{self.noun} {model!r}"
        self._on_hub = not Path(model).is_dir()
        if not model.strip() or (self._on_hub and model.startswith(("/", ".", "~"))):
            raise SettingError(f"{self.label} is not a folder: {self.advice}")
        self._revision = revision
        self.folder = self._download(self.described_by) if self._on_hub else Path(model)
        self._tensors: dict[str, StoredTensor] = {}

    @property
    def commit(self) -> str | None:
        """The hub commit that the files come from; None for a folder."""
        return self._revision if self._on_hub else None

    def check_weights_exist(self) -> None:
        """Downloads none."""
        names = [self.weights_file, f"{self.weights_file}.index.json"]
        if any(map(self.has_file, names)):
            return
        can_ask = self._on_hub and not is_offline_mode()
        if not (can_ask and any(file_exists(self.model, name, revision=self._revision) for name in names)):
            raise SettingError(f"{self.label} has no {self.weights_file}; pickled weights aren't read")

    def has_file(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def path(self, name: str) -> Path:
        if not self.has_file(name):
            raise SettingError(f"{self.label} has no {name}")
        return self.folder / name

    def text(self, name: str) -> str:
        raw = self.path(name).read_bytes()
        try:
            return raw.decode(json.detect_encoding(raw))  # which knows a BOM, and UTF-16
        except UnicodeDecodeError:
            raise SettingError(f"{self.label}: {name} must be saved as UTF-8") from None

    def json(self, name: str) -> dict[str, Any]:
        text = self.text(name)
        try:
            content = json.loads(text)
        except ValueError as error:
            raise SettingError(f"{self.label}: {name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise SettingError(f"{self.label}: {name} must hold a JSON object")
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
                    raise SettingError(f"{self.label}: {path.name} is damaged: {error}") from None
        return self._tensors

    def tensor(self, name: str) -> Tensor:
        # Opened for each tensor, so that the file's pages leave memory as loading goes on.
        with safe_open(self.tensors()[name].file, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _fetch_weights(self) -> list[str]:
        """A single file wins, as in Transformers: an index beside it is left over from an earlier save."""
        if self._fetch(self.weights_file):
            return [self.weights_file]
        index_file = f"{self.weights_file}.index.json"
        if not self._fetch(index_file):
            raise SettingError(f"{self.label} has no {self.weights_file}; pickled weights aren't read")
        if not isinstance(index := self.json(index_file).get("weight_map"), dict):
            raise SettingError(f"{self.label}: weight_map in {index_file} must be a JSON object")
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
            config = Path(hf_hub_download(self.model, self.described_by[0], revision=self._revision))
            self._revision = config.parent.name
            for name in files:
                self._download_if_there(name)
        except hub_errors.GatedRepoError:
            reason = "it is gated: accept its terms on the hub, and set HF_TOKEN"
        except hub_errors.RevisionNotFoundError:
            reason = f"it has no revision {self._revision!r}"
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            reason = f"it doesn't exist, or needs HF_TOKEN: {self.advice}"
        except Exception as error:  # the hub's client lets its transport's errors through
            cause = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
            reason = f"the hub didn't serve it ({cause}): {self.advice}"
        else:
            return config.parent
        raise SettingError(f"{self.label} can't be loaded, because {reason}")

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


class Checkpoint(Files):
    noun = "model"
    advice = "give a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder"
    described_by = ["config.json", "generation_config.json", *TOKENIZER_FILES, CHAT_TEMPLATE, ADAPTER_CONFIG]
    weights_file = "model.safetensors"

    def __init__(self, model: str, revision: str | None = None) -> None:
        super().__init__(model, revision)
        if self.has_file(ADAPTER_CONFIG):
            raise SettingError(
                f"{self.label} has an {ADAPTER_CONFIG}. Serve its base model, and name this in spec.adapters "
                "(--lora-modules); or merge it into the weights, and remove that file"
            )


class AdapterFiles(Files):
    noun = "adapter"
    advice = "give the Hugging Face id of a PEFT adapter, or a folder"
    described_by = [ADAPTER_CONFIG]
    weights_file = "adapter_model.safetensors"
