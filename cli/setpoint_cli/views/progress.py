"""Progress, on stderr: a bar on a terminal, and elsewhere a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LINE_SECONDS = 30


@contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[..., None]]:
    """Yields a function that counts one more, or sets how much is done."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console, said = Console(stderr=True), time.monotonic()
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=total)

        def advance(done: float | None = None) -> None:
            nonlocal said
            progress.update(task, completed=done, advance=1 if done is None else None)
            if not console.is_terminal and time.monotonic() - said >= LINE_SECONDS:
                print(f"{label}: {progress.tasks[0].completed:.0f} of {total:.0f}", file=sys.stderr)
                said = time.monotonic()

        yield advance
