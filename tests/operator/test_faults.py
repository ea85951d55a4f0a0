"""Watches that die, events that are missed, and time that passes, against an API server in memory."""

import asyncio
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.backend import StalledError
from setpoint_operator.kube.api import ApiError, path_to
from setpoint_operator.kube.backend import KubeBackend
from setpoint_operator.kube.children import Installation
from setpoint_operator.kube.family import Cluster, GoneError
from setpoint_operator.kube.lease import Lease, LeaseLostError
from setpoint_operator.kube.loops import Loops
from setpoint_operator.kube.metrics import Metrics
from setpoint_operator.kube.mirror import Mirror
from setpoint_operator.kube.objects import ENGINE, GATEWAY, Owner
from setpoint_operator.manifest import parse_spec
from setpoint_operator.status import Status
from setpoint_operator.summary import Stamp, summarise
from setpoint_tuner.observation import Observation
from setpoint_tuner.slo import Judgement
from setpoint_tuner.state import TunerState
from setpoint_tuner.stored import format_timestamp
from tests.support.manifests import TENANT, resource
from tests.support.processes import eventually

OWNER = Owner("chat", "team", "uid")


class MemoryApi:
    def __init__(self):
        self.objects, self.versions, self.is_down = {}, count(1), False
        self.watch_breaks = asyncio.Event()

    def put(self, obj, path=None):
        obj = obj | {"metadata": obj["metadata"] | {"resourceVersion": str(next(self.versions))}}
        self.objects[path or path_to(obj)] = obj
        return obj

    async def get(self, path):
        if self.is_down:
            raise ApiError(503, "down")
        return self.objects.get(path)

    async def apply(self, obj):
        return self.put(obj)

    async def apply_new(self, obj):
        if path_to(obj) in self.objects:
            raise ApiError(409, "conflict")
        return await self.apply(obj)

    async def create(self, path, obj):
        self.put(obj, f"{path}/{obj['metadata']['name']}")

    async def merge(self, path, changes):
        if changes["metadata"]["resourceVersion"] != self.objects[path]["metadata"]["resourceVersion"]:
            raise ApiError(409, "conflict")
        self.put(self.objects[path] | {"spec": self.objects[path]["spec"] | changes["spec"]}, path)

    async def pages(self, path, **_):
        if "/namespaces/deleted/" in path:
            raise ApiError(403, "forbidden")
        items = [obj for key, obj in self.objects.items() if key.split("/")[-2] == path.split("/")[-1]]
        yield {"metadata": {"resourceVersion": "1"}, "items": items}

    async def watch(self, path, **_):
        await self.watch_breaks.wait()
        raise ApiError(410, "too old")
        yield


@pytest.fixture
def api():
    return MemoryApi()


@pytest.fixture
def clock():
    return SimpleNamespace(now=2e9)


def put_resource(api, generation=1):
    metadata = {"name": "chat", "namespace": "team", "uid": "uid", "generation": generation}
    return api.put(resource(model="m") | {"metadata": metadata})


def pod(name, created=0, **status):
    owners = [{"kind": "ReplicaSet", "name": "chat-engine-abc"}]
    metadata = {"name": name, "namespace": "team", "labels": OWNER.labels(ENGINE), "ownerReferences": owners}
    metadata["creationTimestamp"] = format_timestamp(created)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {}, "status": status}


async def test_the_mirror_forgets_what_went_while_its_watch_was_down_and_knows_when_it_is_deaf(api, clock):
    mirror = Mirror(api, [None], lambda: clock.now)
    gone, _ = api.put(pod("gone")), api.put(pod("kept"))
    following = asyncio.create_task(mirror.follow())
    await mirror.filled()
    assert (len(mirror.family(OWNER)), mirror.problem) == (2, None)
    clock.now += 200
    assert "has stopped" in mirror.problem
    del api.objects[path_to(gone)]
    api.watch_breaks.set()
    await eventually(lambda: not mirror.problem, "the watches to start again")
    assert list(mirror.family(OWNER)) == [("Pod", "kept")]
    following.cancel()


async def test_a_listed_namespace_that_is_gone_holds_up_no_other(api):
    namespaces = ["deleted", "team"]
    mirror, loops = Mirror(api, namespaces), Loops(api, namespaces, None, Metrics())
    following = asyncio.create_task(mirror.follow())
    await mirror.filled()
    await loops.wait_for_definition()
    await loops.audit()
    assert list(map(mirror.has_read, namespaces)) == [False, True]
    following.cancel()


async def test_the_audit_makes_up_for_a_dead_watch_and_fails_liveness(api, clock):
    generations = []

    async def reconcile(spec, generation):
        generations.append(generation)

    def reconciler_for(owner, status):
        return SimpleNamespace(reconcile=reconcile, interval=600, status=status)

    loops = Loops(api, [None], reconciler_for, Metrics(), lambda: clock.now)
    await loops.on_event({"type": None, "object": put_resource(api)})
    edited = put_resource(api, generation=2)
    await loops.audit()
    await eventually(lambda: 2 in generations, "the edit to be reconciled")
    assert loops.problem is None
    clock.now += 100
    await loops.audit()
    assert "has stopped" in loops.problem
    await loops.on_event({"type": "MODIFIED", "object": edited})
    await loops.audit()
    assert loops.problem is None and len(loops.deployments()) == 1
    api.objects.clear()
    await loops.audit()
    assert loops.deployments() == []


async def test_a_lease_passes_on_only_after_its_holder_has_stopped(api):
    first, second = (Lease(api, "setpoint", "operator", name, seconds=1) for name in ("first", "second"))
    await first.acquire()
    api.is_down = True
    keeping, waiting = asyncio.create_task(first.keep()), asyncio.create_task(second.acquire())
    with pytest.raises(LeaseLostError):
        await keeping
    assert not waiting.done()
    api.is_down = False
    await waiting
    await first.release()
    assert [lease["spec"]["holderIdentity"] for lease in api.objects.values()] == ["second"]


@pytest.fixture
def backend(api, clock):
    put_resource(api)
    cluster = Cluster(
        api, Mirror(api, [None]), Installation("cpu", "cuda", "control"), clock=lambda: clock.now
    )
    backend = KubeBackend(cluster, OWNER, Status())
    backend.mirror = cluster.mirror
    return backend


async def test_a_pod_with_no_node_waits_for_one_and_the_budget_goes_on_guarding_the_rest(api, clock, backend):
    async def state():
        await backend.ensure(spec, Knobs())
        workloads, stamp = await backend.workloads(), Stamp(Status(), 1, clock.now)
        workloads = replace(workloads, engines=[replace(each, is_current=True) for each in workloads.engines])
        nothing = Observation(frozenset(), [], None)
        status = summarise(stamp, spec, workloads, nothing, Judgement({}), TunerState(knobs=Knobs()), None)
        budget = backend.mirror.family(OWNER)["PodDisruptionBudget", "chat-engine"]["spec"]["maxUnavailable"]
        (condition,) = (each for each in status.conditions if each.status == "True")
        assert "Insufficient cpu" in condition.message
        return condition.type, budget

    spec = parse_spec({"model": "m", "replicas": 2})
    unschedulable = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    unschedulable |= {"message": "Insufficient cpu", "lastTransitionTime": format_timestamp(clock.now)}
    backend.mirror.note("Pod", api.put(pod("new", clock.now, conditions=[unschedulable])))
    clock.now += 1
    assert await state() == ("Reconciling", 1)
    clock.now += 600
    assert await state() == ("Stalled", 1)


async def test_an_outage_locks_no_tenant_out(api, clock, backend):
    spec = parse_spec({"model": "m", "tenants": [TENANT]})
    api.put(OWNER.secret("keys", {"token": "key"}), "/api/v1/namespaces/team/secrets/search-key")
    await backend.ensure(spec, Knobs())
    api.is_down, clock.now = True, clock.now + 60
    with pytest.raises(ApiError):
        await backend.ensure(spec, Knobs())
    assert (await backend.workloads()).locked_out == {}


async def test_a_secret_applied_just_after_its_resource_is_in_the_first_config(api, backend):
    async def get_then_apply_the_secret(path):
        found = api.objects.get(path)
        if path.endswith("/secrets/search-key"):
            api.put(OWNER.secret("keys", {"token": "key"}), path)
        return found

    api.get = get_then_apply_the_secret
    await backend.ensure(parse_spec({"model": "m", "tenants": [TENANT]}), Knobs())
    assert (await backend.workloads()).locked_out == {}


async def test_new_children_are_made_without_being_looked_for(api, backend):
    api.get = AsyncMock(wraps=api.get)
    await backend.ensure(parse_spec({"model": "m"}), Knobs())
    assert (api.get.await_count, len(backend.mirror.family(OWNER))) == (2, 11)  # the resource, and one name


async def test_nothing_is_made_beside_anothers_service(api, backend):
    api.put({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "chat", "namespace": "team"}})
    before = dict(api.objects)
    with pytest.raises(StalledError, match="Service chat exists"):
        await backend.ensure(parse_spec({"model": "m"}), Knobs())
    assert api.objects == before


@pytest.mark.parametrize(
    ("kind", "component"),
    [("Role", GATEWAY), ("PodDisruptionBudget", ENGINE), ("Deployment", ENGINE), ("Deployment", GATEWAY)],
)
async def test_no_pod_starts_while_any_name_is_taken(api, backend, kind, component):
    metadata = {"name": f"chat-{component}", "namespace": "team"}
    theirs = api.put(OWNER.child(kind, component) | {"metadata": metadata})
    with pytest.raises(StalledError, match=f"{kind} chat-{component} exists"):
        await backend.ensure(parse_spec({"model": "m"}), Knobs())
    assert [each for each in api.objects.values() if each["kind"] == "Deployment" and each != theirs] == []


async def test_a_recent_eviction_is_named_while_an_engine_is_missing(api, clock, backend):
    async def message():
        spec, nothing = parse_spec({"model": "m"}), Observation(frozenset(), [], None, False)
        stamp, tuner = Stamp(Status(), 1, clock.now), TunerState(knobs=Knobs())
        status = summarise(stamp, spec, await backend.workloads(), nothing, Judgement({}), tuner, None)
        return status.condition("Ready").message

    for name, age, why in (("older", 60, "Low on disk."), ("newer", 30, "Low on memory.")):
        evicted = pod(name, clock.now - age, phase="Failed", reason="Evicted", message=why)
        backend.mirror.note("Pod", api.put(evicted))
    assert await message() == "0 of 1 engines are ready. Its node stopped newer (Evicted): Low on memory."
    clock.now += 3600
    assert await message() == "0 of 1 engines are ready."


async def test_an_admission_webhook_that_is_down_is_named(api, backend):
    api.apply = AsyncMock(side_effect=ApiError(500, 'Internal error occurred: failed calling webhook "x"'))
    with pytest.raises(StalledError, match="failed calling webhook"):
        await backend.ensure(parse_spec({"model": "m"}), Knobs())


async def test_children_are_not_made_for_a_resource_that_is_gone(api, backend):
    api.objects.clear()
    with pytest.raises(GoneError):
        await backend.ensure(parse_spec({"model": "m"}), Knobs())
    assert api.objects == {}
