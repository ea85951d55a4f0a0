"""What several commands need: errors for people, a listening socket, logging."""

import errno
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
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from setpoint_operator.spec import Spec

DEFAULT_STATE_DIR = Path(".setpoint")
IN_A_POD = "KUBERNETES_SERVICE_HOST"  # the kubelet always sets it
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
    if all(
        find_spec(module)
        for module in ("torch", "fastapi", "tokenizers", "safetensors", "llguidance", "transformers")
    ):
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


def require_runtime(spec: "Spec") -> None:
    from setpoint_operator.runtimes import runtime_of
    from setpoint_operator.runtimes.interface import MissingRuntimeError

    if not runtime_of(spec).needs_plugin:  # it is the bundled engine
        require_engine()
    with explained(MissingRuntimeError):
        runtime_of(spec).local_program()


def bind(host: str, port: int) -> socket.socket:
    """Claims the port before any slow work. Connections are refused until its server listens."""
    if host == "0.0.0.0" and IN_A_POD in os.environ and socket.has_dualstack_ipv6():
        host = "::"  # a pod's address may be of either family
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if host == "::":
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, getattr(error, "strerror", error)) from None
    return listener


@contextmanager
def port_may_be_taken(host: str, port: int) -> Iterator[None]:
    """Two processes can both bind a port. The second to listen on it loses."""
    try:
        yield
    except* OSError as errors:
        if not errors.subgroup(lambda each: getattr(each, "errno", None) == errno.EADDRINUSE):
            raise
        raise _cannot_listen(host, port, os.strerror(errno.EADDRINUSE)) from None


def _cannot_listen(host: str, port: int, reason: object) -> CommandError:
    return CommandError(f"can't listen on {host}:{port} ({reason}); choose another --host or --port")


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
