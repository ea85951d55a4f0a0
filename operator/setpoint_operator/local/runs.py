"""One resource under `setpoint up`: its control loop, and its processes until they have gone."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp

from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE
from setpoint_engine.supervision import admin_token
from setpoint_operator.control.attached.reconcile import TunerReconciler
from setpoint_operator.control.probing.wishes import request_in
from setpoint_operator.control.reconcile import Reconciler
from setpoint_operator.control.rollout.steps import resumed
from setpoint_operator.control.shared_gateway import GatewayReconciler
from setpoint_operator.local.attached import LocalTunerBackend
from setpoint_operator.local.backend import LocalBackend
from setpoint_operator.local.child import Child
from setpoint_operator.local.gateway import LocalGateway, gateway_folder
from setpoint_operator.local.loading import Loading
from setpoint_operator.local.narration import Narrator
from setpoint_operator.local.store import StateError, Store
from setpoint_operator.manifest import Manifest
from setpoint_operator.spec import SharedGatewaySpec, Spec, TunerSpec
from setpoint_operator.status import GatewayStatus, Status, TunerStatus
from setpoint_tuner.live.advisor import Advisor
from setpoint_tuner.live.pool import SearchPool

_STARTING_PASS_SECONDS = 0.5


class StartError(Exception):
    pass


@dataclass(frozen=True)
class Site:
    """What the resources of one `setpoint up` share."""

    path: Path
    store: Store
    session: aiohttp.ClientSession
    searches: SearchPool
    host: str
    port: int
    out_of_time: asyncio.Event  # open requests are no longer waited for


class Run:
    def __init__(self, site: Site, say: Callable[[str], None]) -> None:
        self.is_wanted = True
        self._site = site
        self._narrator = Narrator(say)
        self._woken = asyncio.Event()

    def stop(self) -> None:
        self.is_wanted = False
        self._woken.set()

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(
                self._woken.wait(), seconds if self._narrator.has_served else _STARTING_PASS_SECONDS
            )
        self._woken.clear()

    async def _drain(self, children: Sequence[Child]) -> None:
        for child in children:
            child.drain()
        try:
            while not (all(child.has_drained for child in children) or self._site.out_of_time.is_set()):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        finally:
            for child in children:
                child.close()


class GatewayRun(Run):
    def __init__(self, site: Site, manifest: Manifest[SharedGatewaySpec], say: Callable[[str], None]) -> None:
        super().__init__(site, say)
        self.manifest = manifest
        self.backend = LocalGateway(site.store.folder, manifest.name, site.session, site.host, site.port)

    async def run(self) -> None:
        reconciler, child = (
            GatewayReconciler(self.backend, self._site.session, GatewayStatus()),
            self.backend.process.child,
        )
        spec, generation = None, 0
        with self._site.store.claim(gateway_folder(Path(), self.manifest.name).name):
            try:
                while self.is_wanted:
                    generation += spec != self.manifest.spec
                    spec, self.backend.secrets = self.manifest.spec, self.manifest.secrets
                    try:
                        await reconciler.reconcile(spec, generation)
                        self._narrator.say_once("disk", None)
                    except OSError as error:
                        self._narrator.say_once("disk", f"Edits can't reach the gateway: {error}")
                    self._narrator.tell_of_gateway(reconciler.status)
                    await self._pause(reconciler.interval)
            finally:
                await self._drain([child])


class DeploymentRun(Run):
    def __init__(self, site: Site, manifest: Manifest[Spec], say: Callable[[str], None]) -> None:
        super().__init__(site, say)
        self.manifest = manifest
        self.shared: LocalGateway | None = None  # the LLMGateway in its file, which has the port

    def follow(self, manifest: Manifest[Spec], shared: LocalGateway | None) -> None:
        if (manifest, shared) != (self.manifest, self.shared):
            self.manifest, self.shared = manifest, shared
            self._woken.set()

    async def run(self) -> None:
        site, name, say = self._site, self.manifest.name, self._narrator.say
        with site.store.claim(name):
            saved = site.store.resume(name, Status())
            rollout = resumed(saved.status.rollout, self.manifest.spec)
            saved = replace(saved, status=saved.status.model_copy(update={"rollout": rollout}))
            say(f"Starting {self.manifest.spec.model}. State and logs are in {site.store.folder / name}.")
            backend = LocalBackend(site.store, saved, site.session, site.host, site.port, say)
            reconciler = Reconciler(backend, site.session, saved.status, advisor=Advisor(site.searches))
            try:
                await self._loop(backend, reconciler)
            finally:
                await reconciler.close()
                with suppress(OSError):
                    backend.leave()
                await self._drain(backend.children)
                with suppress(OSError):  # `setpoint status` can tell from the lock that we have stopped
                    site.store.save(backend.saved.stopped())

    async def _loop(self, backend: LocalBackend, reconciler: Reconciler) -> None:
        narrator = self._narrator
        loading = Loading(self._site.store.folder / self.manifest.name, narrator)
        while self.is_wanted:
            spec, backend.secrets = self.manifest.spec, self.manifest.secrets
            backend.shared, backend.port = self.shared, None if self.shared else self._site.port
            backend.saved = backend.saved.with_spec(spec)
            reconciler.probe_request = request_in(self._site.store.annotations(self.manifest.name))
            try:
                await reconciler.reconcile(spec, backend.saved.generation)
                narrator.say_once("disk", None)
            except OSError as error:
                narrator.say_once("disk", f"Tuning is paused, because state can't be saved: {error}")
            narrator.tell_of_deployment(reconciler.status, self._site.path)
            loading.tell(reconciler.status)
            # Once it has served, a bad edit leaves it running. Before that, one alone has nothing to keep.
            narrator.has_served |= bool(reconciler.status.rollout and reconciler.status.rollout.candidate)
            if not (narrator.has_served or self.shared) and (
                problem := _why_it_cannot_start(backend, reconciler.status)
            ):
                raise StartError(problem)
            await self._pause(reconciler.interval)


class TunerRun(Run):
    def __init__(self, site: Site, manifest: Manifest[TunerSpec], say: Callable[[str], None]) -> None:
        super().__init__(site, say)
        self.manifest = manifest

    async def run(self) -> None:
        site, name, narrator = self._site, self.manifest.name, self._narrator
        if not admin_token():
            raise StateError(
                f"{name}: set {ADMIN_TOKEN_VARIABLE} to the token that its engines were started with"
            )
        with site.store.claim(name):
            backend = LocalTunerBackend(site.store, site.store.resume(name, TunerStatus()), narrator.say)
            status = backend.saved.status
            assert isinstance(status, TunerStatus)
            reconciler = TunerReconciler(backend, site.session, status, advisor=Advisor(site.searches))
            try:
                while self.is_wanted:
                    backend.saved = backend.saved.with_spec(spec := self.manifest.spec)
                    try:
                        await reconciler.reconcile(spec, backend.saved.generation)
                        narrator.say_once("disk", None)
                    except OSError as error:
                        narrator.say_once("disk", f"Tuning is paused, because state can't be saved: {error}")
                    narrator.tell_of_tuner(reconciler.status)
                    await self._pause(reconciler.interval)
            finally:
                await reconciler.let_go()
                with suppress(OSError):
                    site.store.save(backend.saved.stopped())


def _why_it_cannot_start(backend: LocalBackend, status: Status) -> str | None:
    if failed := next((child for child in backend.children if child.refused_settings), None):
        return failed.problem
    stalled = status.condition("Stalled")
    return stalled.message if stalled and stalled.status == "True" and not status.replicas else None
