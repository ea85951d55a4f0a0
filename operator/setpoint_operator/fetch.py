"""Copies a model from S3 to a folder. It runs before an engine starts, and leaves alone what is there."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from obstore.exceptions import BaseError
from obstore.store import S3Store

logger = logging.getLogger(__name__)

# What the hub's repositories hold for other programs, or from training.
_OTHER_FOLDERS = re.compile(r"\..*|original|onnx|openvino|coreml|metal|runs|checkpoint-\d+")
_OTHER_FORMATS = (".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite", ".nemo")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".ckpt")
_REFERRING = ("modules.json", "model.safetensors.index.json", "pytorch_model.bin.index.json")
_OTHER_WEIGHTS = re.compile(r"(pytorch_model|consolidated|optimizer).*\.(bin|pth?)|.*\.gguf")
_VERSIONS = ".fetched"


class FetchError(Exception):
    pass


def fetch(url: str, folder: Path) -> None:
    """The endpoint, region and credentials are the usual AWS_ variables."""
    try:
        store = S3Store.from_url(url, client_options={"allow_http": True, "timeout": "12h"})
        _copy(store, url, folder)
    except (BaseError, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FetchError(f"{url} can't be fetched: {cause}") from None


def _copy(store: S3Store, url: str, folder: Path) -> None:
    listed = {each["path"]: f"{each['e_tag']} {each['size']}" for each in store.list().collect()}
    referring = listed.keys() & _REFERRING if any("/" in name for name in listed) else ()
    references = "".join(bytes(store.get(each).bytes()).decode() for each in referring)
    wanted = {name: listed[name] for name in _model_files(listed, references)}
    if "config.json" not in wanted:
        raise FetchError(f"{url} has no config.json; give the folder that holds it")
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / _VERSIONS
    held: dict[str, str] = json.loads(record.read_bytes()) if record.exists() else {}
    for name in held.keys() - wanted.keys():  # a stale index would point the engine at old shards
        (folder / name).unlink(missing_ok=True)
    for name, version in wanted.items():
        if held.get(name) != version or not (folder / name).exists():
            logger.info("Fetching %s", name)
            _write(folder / name, map(memoryview, store.get(name).stream()))
            held[name] = version
            _write(record, [json.dumps(held).encode()])


def _model_files(names: Collection[str], references: str) -> Iterator[str]:
    """Subfolders, code and vocabularies too: without them an engine may still start, and answer otherwise."""
    paths = list(map(PurePosixPath, names))
    with_safetensors = {path.parent for path in paths if path.suffix == ".safetensors"}
    folders = {parent for path in paths for parent in path.parents}  # some tools store a marker for each
    for path in paths:
        is_a_copy = path.parent in with_safetensors and _OTHER_WEIGHTS.fullmatch(path.name)
        is_other = any(map(_OTHER_FOLDERS.fullmatch, path.parts)) or path.suffix in _OTHER_FORMATS
        is_another_models = (
            len(path.parts) > 1 and path.suffix in _WEIGHTS and f'"{path.parts[0]}' not in references
        )
        if not (is_a_copy or is_other or is_another_models or path in folders):
            yield str(path)


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Whole or not at all: pods that share a cache may fetch at once, and any may be killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fetching-", dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
