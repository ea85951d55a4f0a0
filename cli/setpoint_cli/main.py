"""The command's entry point. Each command imports what it needs only when it runs."""

import atexit
import os
import signal
import sys
import threading
import traceback

import typer

from setpoint_cli import bench, export, manifests, plan, pods, profile, report, serve, status, up
from setpoint_cli.support import CommandError

app = typer.Typer(
    help="Serve a language model at a latency target, and keep tuning it on live traffic.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long flags short
)
for command in (
    up.up,
    status.status,
    report.report,
    serve.serve,
    plan.plan,
    profile.profile,
    bench.bench,
    export.export,
    manifests.validate,
    manifests.render,
    pods.operator,
    pods.gateway,
    pods.fetch,
):
    passes_flags_on = command is profile.profile
    takes_more = passes_flags_on or command is serve.serve
    app.command(context_settings={"allow_extra_args": takes_more, "ignore_unknown_options": passes_flags_on})(
        command
    )


def main() -> None:
    if os.environ.pop("SETPOINT_SUPERVISED", None):
        threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    try:
        _run()
    except BaseException as ending:
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            _exit_without_teardown(ending)
        raise


def _run() -> None:
    try:
        app(prog_name="setpoint")
    except CommandError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _exit_without_teardown(ending: BaseException) -> None:
    """For an engine with several ranks: NCCL's teardown waits for ever on graphs that hold its calls."""
    code = 1
    if isinstance(ending, SystemExit) and isinstance(ending.code, int):
        code = ending.code
    else:
        traceback.print_exception(ending)
    atexit._run_exitfuncs()  # stops the other ranks, and flushes the log
    os._exit(code)


def _stop_with_supervisor() -> None:
    """`setpoint up` holds our stdin open, so its end means that `up` is gone, even by SIGKILL."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
