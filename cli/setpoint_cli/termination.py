"""Makes SIGTERM end a command. A container's first process gets no default action from the kernel."""

import os
import signal
import sys
import threading
import time
from types import FrameType

_TERMINATED = 128 + signal.SIGTERM
_CLEANUP_SECONDS = 2


def exit_on_sigterm() -> None:
    """Holds until a server installs its own handler, to let open requests finish."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, _unwind)
    threading.Thread(target=_insist, args=(reader,), name="sigterm", daemon=True).start()


def _unwind(_number: int, _frame: FrameType | None) -> None:
    sys.exit(_TERMINATED)


def _insist(signals: int) -> None:
    """A handler waits for a native call, and an exit for other threads. Either may be a download."""
    while os.read(signals, 1)[0] != signal.SIGTERM or signal.getsignal(signal.SIGTERM) is not _unwind:
        pass
    time.sleep(_CLEANUP_SECONDS)
    os._exit(_TERMINATED)
