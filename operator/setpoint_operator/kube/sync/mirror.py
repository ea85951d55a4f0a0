"""A copy of every resource's children and pods, so that a pass reads nothing."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping

from setpoint_operator.kube.client.watches import version_of
from setpoint_operator.kube.objects.common import DEPLOYMENT_LABEL, Object, Owner
from setpoint_operator.kube.sync.drift import with_edits_only
from setpoint_operator.kube.sync.pods import eviction_of

_MOST_EVICTED = 256


class Mirror:
    def __init__(self) -> None:
        self._owners: dict[tuple[str, str, str], tuple[str, str]] = {}  # by kind, namespace and name
        self._families: defaultdict[tuple[str, str], dict[tuple[str, str], Object]] = defaultdict(dict)
        # An evicted pod may be gone before the next pass.
        self._evicted: deque[tuple[tuple[str, str], Object]] = deque(maxlen=_MOST_EVICTED)

    def family(self, owner: Owner) -> Mapping[tuple[str, str], Object]:
        """What carries this deployment's label, by kind and name."""
        return self._families.get((owner.namespace, owner.label), {})

    def evicted(self, owner: Owner) -> list[Object]:
        return [pod for whose, pod in self._evicted if whose == (owner.namespace, owner.label)]

    def each_familys(self, namespace: str, kind: str, component: str) -> Iterator[Object]:
        """That child of every deployment in the namespace that has one."""
        for (where, name), family in self._families.items():
            if where == namespace and (child := family.get((kind, f"{name}-{component}"))):
                yield child

    def known(self, kind: str) -> list[Object]:
        return [
            self._families[owner][kind, name]
            for (each, _, name), owner in self._owners.items()
            if each == kind
        ]

    def note(self, kind: str, obj: Object) -> None:
        """Also for what we have just written, which the watch may report later than we look."""
        if (held := self._namesake(kind, obj)) and version_of(held) >= version_of(obj):
            return
        if held:  # its label may have changed
            self.forget(kind, held)
        metadata = obj["metadata"]
        owner = self._owners[_key(kind, obj)] = metadata["namespace"], metadata["labels"][DEPLOYMENT_LABEL]
        self._families[owner][kind, metadata["name"]] = (
            _slim_pod(obj) if kind == "Pod" else with_edits_only(obj)
        )
        if kind == "Pod" and eviction_of(obj) and not (held and eviction_of(held)):
            self._evicted.append((owner, _slim_pod(obj)))

    def forget(self, kind: str, obj: Object) -> None:
        """Only that object, and not a namesake made since."""
        if (held := self._namesake(kind, obj)) and held["metadata"]["uid"] == obj["metadata"]["uid"]:
            owner = self._owners.pop(_key(kind, obj))
            del self._families[owner][kind, obj["metadata"]["name"]]
            if not self._families[owner]:
                del self._families[owner]

    def _namesake(self, kind: str, obj: Object) -> Object | None:
        owner = self._owners.get(_key(kind, obj))
        return self._families[owner][kind, obj["metadata"]["name"]] if owner else None


def _key(kind: str, obj: Object) -> tuple[str, str, str]:
    return kind, obj["metadata"]["namespace"], obj["metadata"]["name"]


def _slim_pod(pod: Object) -> Object:
    metadata = {name: value for name, value in pod["metadata"].items() if name != "managedFields"}
    spec = {"hostNetwork": pod["spec"].get("hostNetwork", False)}
    return {"metadata": metadata, "spec": spec, "status": pod.get("status", {})}
