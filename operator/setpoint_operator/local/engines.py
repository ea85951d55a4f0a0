"""An engine of either runtime, as a process on this machine."""

import os
from collections.abc import Mapping
from pathlib import Path

from setpoint_operator.backend import StalledError
from setpoint_operator.local.child import Child
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.runtimes.interface import MissingRuntimeError
from setpoint_operator.runtimes.plugin import write_plugin
from setpoint_operator.spec import Spec


def engine_process(name: str, spec: Spec, model_folder: str | None, log: Path) -> Child:
    runtime = runtime_of(spec)
    try:
        program = runtime.local_program()
    except MissingRuntimeError as error:
        raise StalledError("WorkloadFailing", str(error)) from None
    return Child(
        name,
        lambda listening: [*program, *runtime.arguments(spec, model_folder, listening)],
        log,
        "127.0.0.1",
        None,
        refusal_codes=runtime.refusal_codes,
    )


def with_runtime(spec: Spec, variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The user's variables, and the runtime's. A plugin is written to the folder."""
    runtime = runtime_of(spec)
    environment = runtime.environment(spec, is_local=True)
    defaults = {name: value for name, value in environment.defaults.items() if name not in os.environ}
    merged = {**defaults, **variables, **environment.fixed}
    if not runtime.is_ours:
        theirs = merged.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        merged["PYTHONPATH"] = os.pathsep.join(filter(None, [str(write_plugin(folder)), theirs]))
    return merged
