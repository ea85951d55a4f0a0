"""Copies a model from S3 to a folder. It runs before an engine starts, and leaves alone what is there."""

import json
import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from obstore.exceptions import BaseError
from obstore.store import S3Store

logger = logging.getLogger(__name__)

_MODEL_FILES = (".json", ".safetensors", ".jinja")  # an engine reads no others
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
    wanted = {
        PurePosixPath(each["path"]).name: f"{each['e_tag']} {each['size']}"
        for each in store.list_with_delimiter()["objects"]
        if each["path"].endswith(_MODEL_FILES)
    }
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


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Whole or not at all: pods that share a cache may fetch at once, and any may be killed."""
    with tempfile.TemporaryDirectory(prefix=".fetching-", dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        with draft.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
