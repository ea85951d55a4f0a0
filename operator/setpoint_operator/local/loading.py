"""Tells how the first engine's start is going, against how long the last one took."""

import time
from contextlib import suppress
from pathlib import Path

from setpoint_operator.local.narration import Narrator
from setpoint_operator.status import Status

_LINE_SECONDS = 15


class Loading:
    def __init__(self, folder: Path, narrator: Narrator) -> None:
        self._path, self._narrator = folder / "last-start-seconds", narrator
        self._began: float | None = time.monotonic()
        self._estimate = "A model that isn't cached is downloaded first, which the engine's log shows."
        with suppress(OSError, ValueError):
            self._estimate = f"The last start took {int(self._path.read_text())} s."

    def tell(self, status: Status) -> None:
        if self._began is None or not status.replicas:
            return
        seconds = int(time.monotonic() - self._began)
        if status.ready_replicas:
            self._began = None
            with suppress(OSError):
                self._path.write_text(str(seconds))
            return
        so_far = seconds - seconds % _LINE_SECONDS
        self._narrator.say_once(
            "loading", f"Loading the model{f': {so_far} s so far' * bool(so_far)}. {self._estimate}"
        )
