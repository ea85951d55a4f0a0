"""What several commands need: errors for people, a listening socket, logging."""

import logging
import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import distributions
from importlib.util import find_spec
from json import dumps, loads
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_STATE_DIR = Path(".setpoint")
Host = Annotated[str, typer.Option(help="Address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="Port to listen on.")]


class CommandError(Exception):
    """Printed as one line, with no traceback."""


@contextmanager
def explained(*errors: type[Exception]) -> Iterator[None]:
    """For errors whose messages are written for the user."""
    try:
        yield
    except errors as error:
        raise CommandError(str(error)) from None


def require_engine() -> None:
    if all(find_spec(module) for module in ("torch", "fastapi", "tokenizers", "safetensors", "llguidance")):
        return
    records = (each.read_text("direct_url.json") for each in distributions(name="setpoint"))
    origin = loads(next(filter(None, records), "{}"))  # where pip got us from
    requirement = ".[engine]"
    if vcs := origin.get("vcs_info"):
        url = origin["url"].replace("file:///", "file://localhost/")  # older pips need a host
        requirement = f"setpoint[engine] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif origin:
        requirement = f"setpoint[engine] @ {origin['url']}"
    command = shlex.join([sys.executable, "-m", "pip", "install", requirement])
    raise CommandError(f"this command needs the engine, which is an extra. Install it with:\n  {command}")


def bind(host: str, port: int) -> socket.socket:
    """Claims the port before any slow work. Connections are refused until its server listens."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise CommandError(
            f"can't listen on {host}:{port} ({reason}); choose another --host or --port"
        ) from None
    return listener


def admin_token() -> str:
    return os.environ.get("SETPOINT_ADMIN_TOKEN", "").strip()


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "resource": getattr(record, "resource", None),
            "message": record.getMessage(),
            "error": record.exc_info and self.formatException(record.exc_info),
        }
        return dumps({name: value for name, value in line.items() if value}, default=str)


def start_logging(*, as_json: bool = False) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    if as_json:
        logging.captureWarnings(True)
        for handler in logging.getLogger().handlers:
            handler.setFormatter(_JsonLines())
    for package in ("setpoint_engine", "setpoint_gateway", "setpoint_operator", "setpoint_tuner"):
        logging.getLogger(package).setLevel(logging.INFO)
