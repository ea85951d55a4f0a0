"""Finds what has happened to a resource's pods."""

from contextlib import suppress

from setpoint_operator.kube.client.api import ApiError, path_of
from setpoint_operator.kube.objects.common import CANARY, ENGINE, GATEWAY, Object
from setpoint_operator.kube.sync import pods
from setpoint_operator.kube.sync.family import Cluster, Family
from setpoint_operator.status import Incident

_MOST_LOOKS = 3  # an Event may be written after its pod has ended


class Incidents:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._events: dict[str, tuple[Object | None, int]] = {}  # by pod, with how often it was looked for

    async def of(self, family: Family, front: Family) -> list[Incident]:
        found: list[Incident | None] = []
        unexplained: list[Object] = []
        for whose, component in ((family, ENGINE), (family, CANARY), (front, GATEWAY)):
            name, present = whose.owner.child_name(component), whose.pods(component)
            evicted = [
                each for each in self._cluster.mirror.evicted(whose.owner) if pods.belongs_to(each, name)
            ]
            present += [worker for each in present for worker in whose.owned_by(each["metadata"]["name"])]
            found += [pods.last_restart(each, is_engine=component != GATEWAY) for each in present]
            found += map(pods.eviction_of, evicted)
            unexplained += filter(pods.has_ended_unexplained, present)
        self._events = {each["metadata"]["uid"]: await self._event_of(each) for each in unexplained}
        found += [pods.eviction_of(each, self._events[each["metadata"]["uid"]][0]) for each in unexplained]
        return [each for each in found if each]

    async def _event_of(self, pod: Object) -> tuple[Object | None, int]:
        metadata = pod["metadata"]
        event, looks = self._events.get(metadata["uid"], (None, 0))
        if not event and looks < _MOST_LOOKS:
            with suppress(ApiError):  # it only explains
                about = f"involvedObject.uid={metadata['uid']},reason=Evicted"
                listed = await self._cluster.api.get(
                    path_of("v1", "Event", metadata["namespace"]), fields=about
                )
                event = next(iter(listed["items"]), None) if listed else None
        return event, looks + 1
