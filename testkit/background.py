"""Work that runs in a thread beside a test."""

import threading
from contextlib import contextmanager


@contextmanager
def in_background(work):
    """`work` is given an event, and must end once that is set."""
    stop = threading.Event()
    thread = threading.Thread(target=work, args=(stop,))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
