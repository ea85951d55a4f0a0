"""The command's entry point. Each command imports what it needs only when it runs."""

import atexit
import os
import sys
import traceback
from importlib.metadata import version
from inspect import signature
from typing import Annotated

import typer

from setpoint_cli.commands import (
    attach,
    bench,
    check,
    export,
    importing,
    manifests,
    plan,
    pods,
    probe,
    profile,
    report,
    save,
    serve,
    status,
    up,
    usage,
    why,
)
from setpoint_cli.options.commands import ClusterCommand, GroupedCommands
from setpoint_cli.support import CommandError
from setpoint_engine.supervision import stop_with_supervisor

app = typer.Typer(
    cls=GroupedCommands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long flags short
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"setpoint {version('setpoint')}")
        raise typer.Exit


@app.callback()
def _setpoint(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve a language model at a latency target, and keep tuning it on live traffic.

    \b
    Examples:
      setpoint up examples/chat.yaml
      setpoint bench http://127.0.0.1:8000 --rate 0.5
      setpoint status --watch
    """


for command in (
    up.up,
    attach.attach,
    status.status,
    why.why,
    usage.usage,
    probe.probe,
    report.report,
    save.save,
    serve.serve,
    check.check,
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
    is_serve, passes_flags_on = command is serve.serve, command is profile.profile
    settings = {"allow_extra_args": is_serve or passes_flags_on, "ignore_unknown_options": passes_flags_on}
    reads_a_cluster = "_context" in signature(command).parameters
    kind = serve.ServeCommand if is_serve else ClusterCommand if reads_a_cluster else None
    app.command(cls=kind, context_settings=settings)(command)
app.command("import")(importing.import_vllm)


def main() -> None:
    stop_with_supervisor()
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
