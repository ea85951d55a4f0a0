"""`setpoint up`: runs the control loop on one manifest until a signal, following edits to the file."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import aiohttp

from setpoint_operator.local.backend import LocalBackend
from setpoint_operator.local.store import Saved, Store
from setpoint_operator.manifest import Manifest, ManifestError, read_manifest
from setpoint_operator.reconcile import Reconciler
from setpoint_operator.status import Status
from setpoint_tuner.advisor import Advisor
from setpoint_tuner.pool import SearchPool
from setpoint_tuner.state import Phase

_STARTING_PASS_SECONDS = 0.5
_DRAIN_SECONDS = 10


class StartError(Exception):
    pass


class Up:
    def __init__(self, path: Path, manifest: Manifest, say: Callable[[str], None]) -> None:
        self._path = path
        self._manifest = manifest
        self._say = say
        self._stop = asyncio.Event()
        self._said: dict[str, str | None] = {}
        self._has_served = False

    async def run(self, store: Store, host: str, port: int) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(signal_number, self._stop.set)
        name = self._manifest.name
        with store.claim(name):
            # Marked as stopped, in case the last run was killed before it could do that.
            saved = (store.load_or_set_aside(name) or Saved(name, 0, {}, Status())).stopped()
            self._say(f"Starting {self._manifest.spec.model}. State and logs are in {store.folder / name}.")
            self._say("A model that isn't cached is downloaded first, which the engine's log shows.")
            async with aiohttp.ClientSession() as session:
                backend = LocalBackend(store, saved, session, host, port, self._say)
                pool = SearchPool()
                try:
                    await self._loop(
                        backend, Reconciler(backend, session, saved.status, advisor=Advisor(pool))
                    )
                finally:
                    pool.close()
                    await self._shut_down(backend)
                    with suppress(OSError):  # `setpoint status` can tell from the lock that we have stopped
                        store.save(backend.saved.stopped())

    async def _loop(self, backend: LocalBackend, reconciler: Reconciler) -> None:
        while not self._stop.is_set():
            self._follow_file()
            backend.secrets = self._manifest.secrets
            fields = self._manifest.spec.model_dump(mode="json", exclude_unset=True)
            if fields != backend.saved.spec:
                backend.saved = replace(backend.saved, spec=fields, generation=backend.saved.generation + 1)
            try:
                await reconciler.reconcile(self._manifest.spec, backend.saved.generation)
                self._say_once("disk", None)
            except OSError as error:
                self._say_once("disk", f"Tuning is paused, because state can't be saved: {error}")
            self._narrate(reconciler.status)
            # Once it has served, a bad edit leaves it running. Before that, there is nothing to keep.
            if not self._has_served and (problem := _why_it_cannot_start(backend, reconciler.status)):
                raise StartError(problem)
            await self._pause(reconciler.interval if self._has_served else _STARTING_PASS_SECONDS)

    def _follow_file(self) -> None:
        if not self._path.is_file():  # a pipe, or an editor in the middle of saving
            return
        try:
            manifest = read_manifest(self._path)
            if manifest.name != self._manifest.name:
                raise ManifestError(f"{self._path}: metadata.name can't change while it runs")
        except ManifestError as error:
            self._say_once("file", f"Keeping the last good manifest. {error}")
        else:
            self._manifest = manifest
            self._say_once("file", None)

    def _narrate(self, status: Status) -> None:
        ready, slo = status.condition("Ready"), status.condition("SLOMet")
        if ready:
            self._say_once("suspend", ready.message if ready.reason == "Suspended" else None)
        if not (ready and slo and status.tuning):
            return
        tenants = status.condition("TenantsReady")
        self._say_once("tenants", f"Tenants: {tenants.message}" if tenants else None)
        if scaling := status.autoscaling:
            self._say_once("scaling", f"Engines wanted: {scaling.replicas}. {scaling.reason}")
        stalled = status.condition("Stalled")
        self._has_served |= ready.status == "True"
        if ready.status == "True":
            self._say_once("ready", f"Ready at {status.url}/v1")
        elif self._has_served or (stalled and stalled.status == "True"):
            self._say_once("ready", f"Not ready: {ready.message}")
        self._say_once("knobs", f"Knobs: {status.tuning.knobs}" if self._has_served else None)
        if slo.status != "Unknown" and self._said.get("slo") != slo.status:
            self._said["slo"] = slo.status
            self._say(f"SLO {slo.reason.lower()}. {slo.message}")
        if status.tuning.phase not in (Phase.WAITING, Phase.OBSERVING):
            self._say_once("tuning", status.tuning.message)
        patch = status.tuning.patch if status.tuning.recommendation else None
        self._say_once("patch", patch and f"To apply that, merge this into {self._path}:\n{patch.rstrip()}")

    def _say_once(self, topic: str, line: str | None) -> None:
        if line and self._said.get(topic) != line:
            self._say(line)
        self._said[topic] = line

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)

    async def _shut_down(self, backend: LocalBackend) -> None:
        """Open requests get a few seconds to finish. A second signal doesn't wait."""
        self._stop.clear()
        for child in backend.children:
            child.drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while any(child.is_alive for child in backend.children) and not self._stop.is_set():
                    await self._pause(0.05)
        for child in backend.children:
            child.close()


def _why_it_cannot_start(backend: LocalBackend, status: Status) -> str | None:
    if failed := next((child for child in backend.children if child.refused_settings), None):
        return failed.problem
    stalled = status.condition("Stalled")
    return stalled.message if stalled and stalled.status == "True" and not status.replicas else None
