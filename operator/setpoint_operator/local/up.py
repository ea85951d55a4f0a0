"""`setpoint up`: runs a control loop for each resource in a file until a signal, following edits to it."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import aiohttp

from setpoint_operator.local.narration import Narrator
from setpoint_operator.local.runs import DeploymentRun, GatewayRun, Site, TunerRun
from setpoint_operator.local.store import StateError, Store
from setpoint_operator.manifest import Bundle, ManifestError, read_local_bundle
from setpoint_tuner.live.pool import SearchPool

_FILE_SECONDS = 0.5
_DRAIN_SECONDS = 10


class Up:
    def __init__(self, path: Path, bundle: Bundle, say: Callable[[str], None]) -> None:
        self._path = path
        self._bundle = bundle
        self._first_names = set(bundle.names)
        self._narrator = Narrator(say)
        self._stop = asyncio.Event()
        self._content = b""
        self._deployments: dict[str, DeploymentRun] = {}
        self._gateway: GatewayRun | None = None
        self._tasks: dict[DeploymentRun | GatewayRun | TunerRun, asyncio.Task[None]] = {}

    async def run(self, store: Store, host: str, port: int) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(signal_number, self._stop.set)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            with closing(SearchPool()) as searches:
                site = Site(self._path, store, session, searches, host, port, asyncio.Event())
                try:
                    while not self._stop.is_set():
                        self._reap()
                        self._follow_file()
                        self._match_tuners(site)
                        self._match_runs(site)
                        await self._pause(_FILE_SECONDS)
                finally:
                    await self._shut_down(site)

    def _reap(self) -> None:
        """Raises the error of one that failed, unless it came by an edit and its folder is in use."""
        for run in [run for run, task in self._tasks.items() if task.done()]:
            self._deployments = {name: each for name, each in self._deployments.items() if each is not run}
            self._gateway = None if self._gateway is run else self._gateway
            error = self._tasks.pop(run).exception()
            if isinstance(error, StateError) and run.manifest.name not in self._first_names:
                self._narrator.say_once("state", str(error))
            elif error:
                raise error

    def _follow_file(self) -> None:
        content = self._content
        with suppress(OSError):  # an editor in the middle of saving
            content = self._path.read_bytes() if self._path.is_file() else content  # not a pipe
        if content == self._content:
            return
        self._content = content
        try:
            bundle = read_local_bundle(self._path)
            is_lone = all(each.deployments and not each.gateways for each in (bundle, self._bundle))
            if is_lone and bundle.deployments[0].name != self._bundle.deployments[0].name:
                raise ManifestError(f"{self._path}: metadata.name can't change while it runs")
        except ManifestError as error:
            self._narrator.say_once("file", f"Keeping the last good manifest. {error}")
        else:
            self._bundle = bundle
            self._narrator.say_once("file", None)

    def _match_runs(self, site: Site) -> None:
        gateway = next(iter(self._bundle.gateways), None)
        if self._gateway and (not gateway or gateway.name != self._gateway.manifest.name):
            self._gateway.stop()
            self._gateway = None
        if gateway and not self._gateway:
            if any(isinstance(run, GatewayRun) and run.manifest.name == gateway.name for run in self._tasks):
                return  # its namesake still drains, and holds the folder
            self._gateway = GatewayRun(site, gateway, self._sayer(gateway.name))
            self._tasks[self._gateway] = asyncio.create_task(self._gateway.run())
        if gateway and self._gateway:
            self._gateway.manifest = gateway

        wanted = {manifest.name: manifest for manifest in self._bundle.deployments}
        for name in self._deployments.keys() - wanted.keys():
            self._deployments[name].stop()
        for name, manifest in wanted.items():
            if name not in self._deployments:
                run = self._deployments[name] = DeploymentRun(site, manifest, self._sayer(name))
                self._tasks[run] = asyncio.create_task(run.run())
            self._deployments[name].follow(manifest, self._gateway.backend if self._gateway else None)

    def _match_tuners(self, site: Site) -> None:
        wanted = {manifest.name: manifest for manifest in self._bundle.tuners}
        running = {run.manifest.name: run for run in self._tasks if isinstance(run, TunerRun)}
        for name in running.keys() - wanted.keys():
            running[name].stop()
        for name, manifest in wanted.items():
            if name not in running:
                run = running[name] = TunerRun(site, manifest, self._sayer(name))
                self._tasks[run] = asyncio.create_task(run.run())
            running[name].manifest = manifest

    def _sayer(self, name: str) -> Callable[[str], None]:
        return lambda line: self._narrator.say(
            f"{name}: {line}" if self._bundle.gateways or self._bundle.names[1:] else line
        )

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)

    async def _shut_down(self, site: Site) -> None:
        """Open requests get a few seconds to finish. A second signal doesn't wait."""
        self._stop.clear()
        for run in self._tasks:
            run.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while not (self._stop.is_set() or all(task.done() for task in self._tasks.values())):
                    await self._pause(0.05)
        site.out_of_time.set()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
