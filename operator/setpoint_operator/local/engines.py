"""A revision's engines, of either runtime, as processes on this machine, and their downloads."""

import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Literal

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE
from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.workloads import Member, live_variables
from setpoint_operator.local.child import Child
from setpoint_operator.local.environment import Secrets, engine_environment, fetch_environment
from setpoint_operator.local.group import as_one_command
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.runtimes.bundled import SETPOINT
from setpoint_operator.runtimes.interface import MissingRuntimeError
from setpoint_operator.runtimes.plugin import write_plugin
from setpoint_operator.runtimes.vllm import as_worker
from setpoint_operator.spec import Spec
from setpoint_operator.spec.source import claim_of, download_name, is_in_s3


class Downloads:
    """From S3, as an init container would."""

    def __init__(self, state_folder: Path) -> None:
        self._state_folder = state_folder
        self._by_folder: dict[str, Child] = {}

    @property
    def children(self) -> list[Child]:
        return list(self._by_folder.values())

    def folder_of(self, spec: Spec) -> str | None:
        return (
            str(self._state_folder / download_name(spec.model, spec.source)) if is_in_s3(spec.model) else None
        )

    def keep_only(self, specs: Sequence[Spec | None]) -> None:
        for folder in self._by_folder.keys() - {self.folder_of(spec) for spec in specs if spec}:
            self._by_folder.pop(folder).close()

    def unfinished(self, spec: Spec, secrets: Secrets) -> Child | None:
        if (folder := self.folder_of(spec)) is None:
            return None
        if folder not in self._by_folder:
            command = [*SETPOINT, "fetch", "--", spec.model, folder]
            self._by_folder[folder] = Child(
                folder, lambda _: command, self._state_folder / "fetch.log", None, None
            )
        (download := self._by_folder[folder]).keep_running(fetch_environment(spec, secrets))
        return None if download.has_succeeded else download


class Engines:
    """What a Deployment is on a cluster. Those that it stops go to `draining`."""

    def __init__(
        self,
        role: Literal["engine", "canary", "check", "probe"],
        folder: Path,
        token: str,
        downloads: Downloads,
        draining: list[Child],
    ) -> None:
        self._role, self._folder, self._token = role, folder, token
        self._downloads, self._draining = downloads, draining
        self._running: dict[str, Child] = {}
        self._wanted: list[str] = []
        self._download: Child | None = None
        self._commit: str | None = None

    @property
    def children(self) -> list[Child]:
        return list(self._running.values())

    @property
    def members(self) -> list[Member]:
        return [child.as_member(is_current=name in self._wanted) for name, child in self._running.items()]

    @property
    def problem(self) -> str | None:
        return self._download.problem if self._download else None

    def ensure(self, spec: Spec | None, knobs: Knobs | None, commit: str | None, secrets: Secrets) -> None:
        self._wanted, self._download = self._names(spec) if spec else [], None
        if spec:
            if claim_of(spec.model):
                raise StalledError("InvalidSpec", "a pvc:// model needs a cluster; here, give its folder")
            variables = with_runtime(spec, engine_environment(spec, secrets), self._folder)
            if download := self._downloads.unfinished(spec, secrets):
                self._download = download
                return
            self._commit = commit if runtime_of(spec).can_pin(spec) else None
            environment = variables | live_variables(spec, knobs) | {ADMIN_TOKEN_VARIABLE: self._token}
            for name in self._wanted:
                self._running[name] = self._running.get(name) or self._new_process(name, spec)
                self._running[name].keep_running(environment)
        self._retire_old()

    def _names(self, spec: Spec) -> list[str]:
        # As on a cluster, a new reference restarts engines, and a new value behind it doesn't.
        references = spec.pod.env, spec.pod.env_from, spec.pod.annotations, spec.source.token_secret_ref
        arguments = runtime_of(spec).arguments(spec, self._downloads.folder_of(spec), ())
        revision = sha256(repr((arguments, references)).encode()).hexdigest()[:6]
        return [f"{self._role}-{revision}-{index}" for index in range(spec.replicas)]

    def _new_process(self, name: str, spec: Spec) -> Child:
        runtime, folder, is_check = runtime_of(spec), self._downloads.folder_of(spec), self._role == "check"
        try:
            program = runtime.local_check_program() if is_check else runtime.local_program()
        except MissingRuntimeError as error:
            raise StalledError("WorkloadFailing", str(error)) from None
        if self._role == "probe":  # it shares this machine's cores with the engines that serve users
            program = ["nice", "-n", "19", *program]
        arguments = runtime.check_arguments if is_check else runtime.arguments

        def command(listening: Sequence[str]) -> Sequence[str]:
            """At each start, since the commit is known only once the first engine has loaded it."""
            leader = [*program, *arguments(spec.at_commit(self._commit), folder, listening)]
            return (
                leader
                if is_check or spec.nodes == 1
                else as_one_command(leader, as_worker(leader), spec.nodes)
            )

        return Child(
            name,
            command,
            self._folder / f"{name}.log",
            "127.0.0.1",
            None,
            refusal_codes=runtime.refusal_codes,
        )

    def _retire_old(self) -> None:
        """An old engine serves until its replacements are ready, so a broken edit takes nothing down."""
        replaced = all(self._running[name].ready for name in self._wanted)
        for name in self._running.keys() - set(self._wanted):
            if replaced or not self._running[name].ready:
                self._draining.append(self._running.pop(name))
                self._draining[-1].drain()


def with_runtime(spec: Spec, variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The user's variables, and the runtime's. A plugin is written to the folder."""
    runtime = runtime_of(spec)
    environment = runtime.environment(spec, None)
    defaults = {name: value for name, value in environment.defaults.items() if name not in os.environ}
    merged = {**defaults, **variables, **environment.fixed}
    if runtime.needs_plugin:
        theirs = merged.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        merged["PYTHONPATH"] = os.pathsep.join(filter(None, [str(write_plugin(folder)), theirs]))
    return merged
