"""An LLMTuner's back end on this machine: the engines are at the URLs that it lists."""

import asyncio
import platform
from collections.abc import Callable
from dataclasses import replace

from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE
from setpoint_engine.supervision import admin_token
from setpoint_operator.control.attached.claims import Target
from setpoint_operator.control.events import Event
from setpoint_operator.control.workloads import Member
from setpoint_operator.local.gateway import TOKEN_FILE
from setpoint_operator.local.store import Saved, Store
from setpoint_operator.spec import TunerSpec
from setpoint_operator.status import Status
from setpoint_tuner.files import write_atomically


class LocalTunerBackend:
    def __init__(self, store: Store, saved: Saved, say: Callable[[str], None]) -> None:
        self.saved = saved
        self._store, self._say = store, say
        write_atomically(
            store.folder / saved.name / TOKEN_FILE, admin_token(), is_private=True
        )  # for `export`

    async def find(self, spec: TunerSpec) -> Target:
        """Their router may be sending to any of them, so a silent one isn't taken to be starting."""
        return Target(
            holder=f"LLMTuner {self.saved.name} in {platform.node()}:{self._store.folder.absolute()}",
            token=admin_token(),
            engines=[Member(url, url, ready=True) for url in spec.endpoints or ()],
            no_plugin="it has no plugin; start it with `setpoint attach -- vllm serve ...`",
            wrong_token=f"it refuses our token; give it and `setpoint up` the same {ADMIN_TOKEN_VARIABLE}",
            silent="it doesn't answer; see that vLLM is running there",
            routers=spec.router_metrics or (),
        )

    async def save(self, status: Status) -> None:
        saved = replace(self.saved, status=status)
        await asyncio.to_thread(self._store.save, saved)
        self.saved = saved

    async def record(self, event: Event) -> None:
        if event.line:
            self._say(event.line)
