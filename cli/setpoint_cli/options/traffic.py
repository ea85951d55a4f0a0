"""What the commands that read traces, call servers or write files have in common."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from typer import Option

from setpoint_cli.support import CommandError
from setpoint_tuner.load import FEWEST_MINUTES, MOST_MINUTES

TimeUnit = Annotated[
    Literal["s", "ms", "us", "ns", "d"] | None,
    Option(help="Of a trace's times, where they are plain numbers; d is a spreadsheet's days."),
]
Minutes = Annotated[
    float,
    Option(
        min=FEWEST_MINUTES,
        max=MOST_MINUTES,
        help="About the most to spend on each capacity. More gives a narrower range.",
    ),
]


def base_url(text: str) -> str:
    """With or without /v1 and its routes."""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise CommandError(f"{text[:200]!r} is not a URL such as http://127.0.0.1:8000")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def check_writable(path: Path, *inputs: Path | str | None) -> None:
    """Before long work, not after it."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CommandError(f"-o {path} can't be written: give a file in a folder that exists")
    for each in filter(None, inputs):
        with suppress(OSError):  # one of the two isn't a file
            if path.samefile(each):
                raise CommandError(f"-o {path} would overwrite one of the inputs; give another file")
