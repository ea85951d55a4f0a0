"""A copy of every deployment's children and pods, kept by watching, so that a pass reads nothing."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from setpoint_operator.kube.api import WATCH_SECONDS, Api, ApiError, is_out_of_reach, path_of
from setpoint_operator.kube.drift import with_edits_only
from setpoint_operator.kube.objects import DEPLOYMENT_LABEL, KINDS, OPTIONAL_KINDS, Object, Owner

logger = logging.getLogger(__name__)

_LONGEST_SILENCE_SECONDS = 3 * WATCH_SECONDS
_ABSENT_KIND_SECONDS = 30
_Key = tuple[str, str, str]  # kind, namespace, name


class Mirror:
    def __init__(
        self, api: Api, namespaces: Sequence[str | None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._api = api
        self._clock = clock
        self._heard = {(kind, namespace): clock() for kind in (*KINDS, "Pod") for namespace in namespaces}
        self._tried = {watch: asyncio.Event() for watch in self._heard}
        self._never_read: set[tuple[str, str | None]] = set()
        self._owners: dict[_Key, tuple[str, str]] = {}
        self._families: defaultdict[tuple[str, str], dict[tuple[str, str], Object]] = defaultdict(dict)

    @property
    def problem(self) -> str | None:
        (kind, _), heard = min(self._heard.items(), key=lambda watch: watch[1])
        is_silent = self._clock() - heard > _LONGEST_SILENCE_SECONDS
        return f"watching each {kind} has stopped" if is_silent else None

    def family(self, owner: Owner) -> Mapping[tuple[str, str], Object]:
        """What carries this deployment's label, by kind and name."""
        return self._families.get((owner.namespace, owner.label), {})

    def each_familys(self, namespace: str, kind: str, component: str) -> Iterator[Object]:
        """That child of every deployment in the namespace that has one."""
        for (where, name), family in self._families.items():
            if where == namespace and (child := family.get((kind, f"{name}-{component}"))):
                yield child

    def forget(self, kind: str, obj: Object) -> None:
        self._forget(_key(kind, obj))

    def note(self, kind: str, obj: Object) -> None:
        """Also for what we have just written, which the watch may report later than we look."""
        metadata = obj["metadata"]
        key, owner = _key(kind, obj), (metadata["namespace"], metadata["labels"][DEPLOYMENT_LABEL])
        held = self._families.get(owner, {}).get((kind, metadata["name"]))
        if held is None or _version(held) < _version(obj):
            self._forget(key)
            self._owners[key] = owner
            self._families[owner][kind, metadata["name"]] = (
                _slim_pod(obj) if kind == "Pod" else with_edits_only(obj)
            )

    async def filled(self) -> None:
        for tried in self._tried.values():
            await tried.wait()

    def has_read(self, namespace: str) -> bool:
        return not any(unread == namespace for _, unread in self._never_read)

    async def follow(self) -> None:
        await asyncio.gather(*(self._follow(kind, namespace) for kind, namespace in self._heard))

    async def _follow(self, kind: str, namespace: str | None) -> None:
        path = path_of(KINDS.get(kind, "v1"), kind, namespace)
        complaint = None
        while True:
            try:
                version = await self._list(path, kind, namespace)
                self._never_read.discard((kind, namespace))
                self._tried[kind, namespace].set()
                while True:
                    self._heard[kind, namespace] = self._clock()
                    version, complaint = await self._watch(path, kind, version), None
            except Exception as error:  # whatever broke it, a fresh list mends it
                if kind in OPTIONAL_KINDS and isinstance(error, ApiError) and error.status in (403, 404):
                    self._heard[kind, namespace] = self._clock()
                    self._tried[kind, namespace].set()
                    await asyncio.sleep(_ABSENT_KIND_SECONDS)
                    continue
                if not (isinstance(error, ApiError) and error.status == 410) and repr(error) != complaint:
                    logger.warning("Watching %s failed, and will be retried: %r", path, error)
                complaint = repr(error)
                if is_out_of_reach(error, namespace):
                    self._heard[kind, namespace] = self._clock()  # a restart wouldn't mend it
                    if not self._tried[kind, namespace].is_set():
                        self._never_read.add((kind, namespace))
                        self._tried[kind, namespace].set()
            await asyncio.sleep(2)

    async def _list(self, path: str, kind: str, namespace: str | None) -> str:
        """Also forgets what was deleted while no watch was open."""
        unseen = {key for key in self._owners if key[0] == kind and namespace in (None, key[1])}
        async for page in self._api.pages(path, labelSelector=DEPLOYMENT_LABEL):
            for obj in page["items"]:
                self.note(kind, obj)
                unseen.discard(_key(kind, obj))
        for key in unseen:
            self._forget(key)
        return str(page["metadata"]["resourceVersion"])

    async def _watch(self, path: str, kind: str, version: str) -> str:
        async for event in self._api.watch(path, labelSelector=DEPLOYMENT_LABEL, resourceVersion=version):
            version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] == "DELETED":
                self._forget(_key(kind, event["object"]))
            elif event["type"] != "BOOKMARK":
                self.note(kind, event["object"])
        return version

    def _forget(self, key: _Key) -> None:
        if owner := self._owners.pop(key, None):
            kind, _, name = key
            del self._families[owner][kind, name]
            if not self._families[owner]:
                del self._families[owner]


def _key(kind: str, obj: Object) -> _Key:
    return kind, obj["metadata"]["namespace"], obj["metadata"]["name"]


def _version(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])


def _slim_pod(pod: Object) -> Object:
    metadata = {name: value for name, value in pod["metadata"].items() if name != "managedFields"}
    spec = {"hostNetwork": pod["spec"].get("hostNetwork", False)}
    return {"metadata": metadata, "spec": spec, "status": pod.get("status", {})}
