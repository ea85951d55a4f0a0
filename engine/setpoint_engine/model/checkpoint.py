"""Finds a checkpoint, by folder or hub id, and reads its JSON and safetensors. Never pickle, never code."""

import json
import logging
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
_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]
_WHAT_A_MODEL_IS = "give a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder"


class Checkpoint:
    """Weights are fetched on first use, so that an unsupported model is refused before a long download."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model = model
        self._on_hub = not Path(model).is_dir()
        if not model.strip() or (self._on_hub and model.startswith(("/", ".", "~"))):
            raise SettingError(f"model {model!r} is not a folder: {_WHAT_A_MODEL_IS}")
        self._revision = revision
        self.folder = self._download(_DESCRIPTION_FILES) if self._on_hub else Path(model)
        self._file_of: dict[str, Path] = {}

    def path(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise SettingError(f"model {self.model!r} has no {name}")
        return self.folder / name

    def json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not (self.folder / name).is_file():
            return {}
        raw = self.path(name).read_bytes()
        try:
            content = json.loads(raw)  # from bytes, so that a BOM or UTF-16 is detected
        except ValueError as error:
            raise SettingError(f"model {self.model!r}: {name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise SettingError(f"model {self.model!r}: {name} must hold a JSON object")
        return content

    def fetch_weights(self) -> None:
        self._tensor_files()

    def has_tensor(self, name: str) -> bool:
        return name in self._tensor_files()

    def tensor(self, name: str, *shape: int) -> Tensor:
        if not self.has_tensor(name):
            raise SettingError(f"model {self.model!r} has no tensor {name}")
        # Opened for each tensor, so that the file's pages leave memory as loading goes on.
        with safe_open(self._file_of[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise SettingError(
                f"model {self.model!r}: {name} is {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        return tensor

    def _tensor_files(self) -> dict[str, Path]:
        if not self._file_of:
            if not isinstance(index := self.json(_INDEX, optional=True).get("weight_map", {}), dict):
                raise SettingError(f"model {self.model!r}: weight_map in {_INDEX} must be a JSON object")
            shards = sorted(set(map(str, index.values())))
            if self._on_hub:
                self._download(shards or [_SINGLE_FILE])
            if not shards and not (self.folder / _SINGLE_FILE).is_file():
                raise SettingError(f"model {self.model!r} has no {_SINGLE_FILE}; pickled weights aren't read")
            for path in map(self.path, shards or [_SINGLE_FILE]):
                try:
                    with safe_open(path, "pt") as file:
                        self._file_of |= dict.fromkeys(file.keys(), path)
                except SafetensorError as error:
                    raise SettingError(f"model {self.model!r}: {path.name} is damaged: {error}") from None
        return self._file_of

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
