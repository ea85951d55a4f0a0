"""How stored files are written: whole or not at all, and never over a damaged one."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4


def write_atomically(path: Path, content: str | bytes, *, is_private: bool = False) -> None:
    draft = path.with_name(f".{uuid4().hex}.tmp")  # its own, since others may write the same file at once
    try:
        draft.touch(0o600 if is_private else 0o666)
        with draft.open("wb") as file:
            if not is_private and path.exists():
                shutil.copymode(path, draft)
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with suppress(OSError):  # on a full disk, half a draft would hold what room there is
            draft.unlink()
        raise


def set_aside(path: Path) -> Path:
    return path.rename(path.with_suffix(f".damaged-{time.time_ns()}"))
