"""kopf watches each kind. A resync, once a minute, makes up for what its watches can't report.

kopf never reports what was deleted while a watch was down, stops altogether when one watch fails, and
looks for a CRD only once. Only `on.event` is used: its timers and daemons would add a finalizer.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import kopf

from setpoint_operator.kube.client.api import Api, ApiError, path_of, plural_of
from setpoint_operator.kube.client.tasks import errors_on_cancelling, set_on_signals
from setpoint_operator.kube.objects.common import Object

logger = logging.getLogger(__name__)

RESYNC_SECONDS, _RETRY_SECONDS = 60, 2


class WatchedKind(NamedTuple):
    api_version: str
    name: str
    label: str | None = None  # only objects that have it
    is_optional: bool = False  # a cluster may lack it, or not let us have it


class Follower(Protocol):
    def note(self, kind: str, obj: Object) -> None:
        """It may be told of one version twice, or of an older one."""

    def forget(self, kind: str, obj: Object) -> None: ...

    def known(self, kind: str) -> Collection[Object]:
        """With at least their metadata."""


class Watch:
    """Tells a follower of one kind of object, in one namespace or in all."""

    def __init__(
        self,
        api: Api,
        kind: WatchedKind,
        namespace: str | None,
        follower: Follower,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.kind, self.namespace = kind, namespace
        self.is_served = False  # so kopf can watch it
        self.has_read = False
        self.answered = asyncio.Event()  # with a list, or with a refusal that waiting won't mend
        self._api, self._follower, self._clock = api, follower, clock
        self._relisted, self._listing = asyncio.Event(), asyncio.Lock()
        self._deleted: set[str] = set()  # uids, since the last list was asked for
        self._heard = 0  # the newest version that kopf has reported
        self._owed: tuple[int, float] | None = None  # a newer one that a list had, and since when
        self._complaint: str | None = None

    @property
    def problem(self) -> str | None:
        """kopf's own liveness endpoint stays green when a watch has stopped."""
        is_deaf = (
            self._owed and self._heard < self._owed[0] and self._clock() - self._owed[1] > RESYNC_SECONDS
        )
        return f"watching each {self.kind.name} has stopped" if is_deaf else None

    def hear(self, event: Mapping[str, Any]) -> None:
        obj = event["object"]
        self._heard = max(self._heard, version_of(obj))
        if event["type"] == "DELETED":
            self._deleted.add(obj["metadata"]["uid"])
            self._follower.forget(self.kind.name, obj)
            return
        self._follower.note(self.kind.name, obj)
        if event["type"] is None:  # it has had to list, so it may have missed a deletion
            self._relisted.set()

    async def keep_resyncing(self) -> None:
        while True:
            self._relisted.clear()
            if await self.resync():
                with suppress(TimeoutError):
                    async with asyncio.timeout(RESYNC_SECONDS):
                        await self._relisted.wait()
            await asyncio.sleep(_RETRY_SECONDS)

    async def resync(self) -> bool:
        """False if it should soon be tried again."""
        try:
            async with self._listing:
                await self._list()
        except Exception as error:
            self._owed, status = None, error.status if isinstance(error, ApiError) else None
            if self.kind.is_optional and status in (403, 404):
                self.is_served = False
                self.answered.set()
                return True
            if status == 404:
                self.is_served = False
            # A listed namespace that is deleted takes our Role with it. The others must go on.
            if status == 403 and self.namespace:
                self.answered.set()
            if repr(error) != self._complaint:
                hint = "; is the CRD installed?" * (status == 404)
                logger.warning(
                    "Listing each %s failed, and will be retried: %r%s", self.kind.name, error, hint
                )
            self._complaint = repr(error)
            return False
        self.is_served, self.has_read, self._complaint = True, True, None
        self.answered.set()
        return True

    async def _list(self) -> None:
        kind, newest, self._deleted = self.kind, 0, set()
        unlisted = {
            obj["metadata"]["uid"]: obj
            for obj in self._follower.known(kind.name)
            if self.namespace in (None, obj["metadata"]["namespace"])
        }
        async for obj in self._api.each(path_of(kind.api_version, kind.name, self.namespace), kind.label):
            if (uid := obj["metadata"]["uid"]) not in self._deleted:
                unlisted.pop(uid, None)
                newest = max(newest, version_of(obj))
                self._follower.note(kind.name, obj)
        for obj in unlisted.values():
            self._follower.forget(kind.name, obj)
        if not (self._owed and self._heard < self._owed[0] <= newest):
            self._owed = newest, self._clock()


def version_of(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])


async def keep_watching(watches: Sequence[Watch], namespaces: Sequence[str], stop: asyncio.Event) -> None:
    """kopf is started again when a CRD comes or goes, and when it fails. A signal sets `stop`."""

    def served() -> set[WatchedKind]:
        return {watch.kind for watch in watches if watch.is_served}

    while True:
        kinds = served()
        tasks = await _start_kopf([watch for watch in watches if watch.kind in kinds], namespaces)
        set_on_signals(stop)  # kopf has just taken them, and wouldn't act on one while it is down
        try:
            while kinds == served() and not any(task.done() for task in tasks):
                await asyncio.wait(tasks, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        finally:
            errors = await errors_on_cancelling([*tasks, *_kopf_watchers()])
        if errors:
            logger.warning("Watching stopped, and will start again: %r", errors[0])
            await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.gather(*map(Watch.resync, watches))  # which finds a CRD that has gone


def _kopf_watchers() -> list[asyncio.Task[Any]]:
    """When one fails, kopf leaves the others running, for the end of the process to stop."""
    return [task for task in asyncio.all_tasks() if task.get_name().startswith("watcher for ")]


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy each object several times, for the handlers of changes that we don't have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


async def _start_kopf(watches: Sequence[Watch], namespaces: Sequence[str]) -> Collection[asyncio.Task[Any]]:
    settings, registry = kopf.OperatorSettings(), kopf.OperatorRegistry()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.persistence.progress_storage = kopf.MultiProgressStorage([])
    settings.queueing.idle_timeout = 0.5  # it keeps a task for each object, for this long
    settings.scanning.disabled = True  # it would need to read every CRD and namespace
    settings.process.ultimate_exiting_timeout = None  # or it would kill us some time after it was stopped
    # Without these, a watch on a connection that has silently died waits for ever.
    settings.watching.server_timeout, settings.watching.client_timeout = 240, 300
    settings.networking.error_backoffs = repeat(_RETRY_SECONDS)  # however long the API server is away
    kopf.on.login(registry=registry)(kopf.login_via_client)

    by_kind = defaultdict[WatchedKind, dict[str | None, Watch]](dict)
    for watch in watches:
        by_kind[watch.kind][watch.namespace] = watch
    for kind, by_namespace in by_kind.items():
        resource = kind.api_version, plural_of(kind.name)
        kopf.on.event(*resource, id=kind.name, param=by_namespace, registry=registry)(_on_event)
        if kind.label:
            settings.watching.label_selectors[resource] = kind.label
    return await kopf.spawn_tasks(
        registry=registry,
        settings=settings,
        standalone=True,  # or another's peering object named `default` would pause us
        clusterwide=not namespaces,
        namespaces=namespaces,
    )


async def _on_event(*, event: Mapping[str, Any], namespace: str | None, param: Any = None, **_: Any) -> None:
    (param.get(namespace) or param[None]).hear(event)
