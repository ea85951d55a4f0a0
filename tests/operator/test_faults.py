"""Watches that die, events that are missed, and time that passes, against an API server in memory."""

import asyncio
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.summary import Stamp, summarise
from setpoint_operator.kube.backend import KubeBackend
from setpoint_operator.kube.client.api import ApiError, path_to
from setpoint_operator.kube.client.lease import Lease, LeaseLostError
from setpoint_operator.kube.client.watches import RESYNC_SECONDS, Watch, WatchedKind
from setpoint_operator.kube.loops import DEPLOYMENTS, Loops
from setpoint_operator.kube.metrics import Metrics
from setpoint_operator.kube.objects.children import Installation
from setpoint_operator.kube.objects.common import ENGINE, GATEWAY, Owner
from setpoint_operator.kube.sync.family import Cluster, GoneError
from setpoint_operator.kube.sync.mirror import Mirror
from setpoint_operator.manifest import parse_spec
from setpoint_operator.spec.names import API_VERSION, KIND
from setpoint_operator.status import Status
from setpoint_tuner.observation import Observation
from setpoint_tuner.slo import Judgement
from setpoint_tuner.state import TunerState
from setpoint_tuner.stored import format_timestamp
from testkit.manifests import TENANT, resource
from testkit.processes import eventually, wait_for
from testkit.simulation.clock import run_virtually

OWNER = Owner("chat", "team", "uid")


class MemoryApi:
    def __init__(self):
        self.objects, self.versions, self.is_down = {}, count(1), False

    def put(self, obj, path=None):
        obj = obj | {"metadata": {"uid": str(next(self.versions))} | obj["metadata"]}
        obj["metadata"]["resourceVersion"] = str(next(self.versions))
        self.objects[path or path_to(obj)] = obj
        return obj

    async def get(self, path, fields=None):
        if self.is_down:
            raise ApiError(503, "down")
        if "/namespaces/deleted/" in path:
            raise ApiError(403, "forbidden")
        return self.objects.get(path)

    async def each(self, path, label_selector):
        await self.get(path)
        for obj in [obj for key, obj in self.objects.items() if key.split("/")[-2] == path.split("/")[-1]]:
            yield obj

    async def apply(self, obj):
        return self.put(obj)

    async def apply_new(self, obj):
        if path_to(obj) in self.objects:
            raise ApiError(409, "conflict")
        return await self.apply(obj)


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


PODS = WatchedKind("v1", "Pod")


async def test_a_resync_forgets_what_went_while_the_watch_was_down(api):
    watch = Watch(api, PODS, None, mirror := Mirror())
    gone, kept = api.put(pod("gone")), api.put(pod("kept"))
    resyncing = asyncio.create_task(watch.keep_resyncing())
    await watch.answered.wait()
    assert len(mirror.family(OWNER)) == 2
    del api.objects[path_to(gone)]
    watch.hear({"type": None, "object": kept})  # which is all that kopf says of its new list
    await asyncio.to_thread(
        wait_for, lambda: len(mirror.family(OWNER)) == 1, "it to go", seconds=RESYNC_SECONDS / 2
    )
    assert list(mirror.family(OWNER)) == [("Pod", "kept")]
    resyncing.cancel()


async def test_a_slow_list_undoes_nothing_that_was_heard_meanwhile(api):
    async def list_and_then_change(*_):
        watch.hear({"type": "DELETED", "object": gone})
        watch.hear({"type": "ADDED", "object": api.put(pod("new"))})
        yield gone

    watch, gone = Watch(api, PODS, None, mirror := Mirror()), api.put(pod("gone"))
    await watch.resync()
    api.each = list_and_then_change
    await watch.resync()
    assert list(mirror.family(OWNER)) == [("Pod", "new")]


def test_news_of_a_deletion_spares_a_namesake_made_since(api):
    mirror, old, new = Mirror(), api.put(pod("same")), api.put(pod("same"))
    for each in (old, new, old):
        mirror.note("Pod", each)
    mirror.forget("Pod", old)
    assert [each["metadata"]["uid"] for each in mirror.known("Pod")] == [new["metadata"]["uid"]]


async def test_a_listed_namespace_that_is_gone_holds_up_no_other(api):
    watches = [Watch(api, PODS, namespace, Mirror()) for namespace in ("deleted", "team")]
    for watch in watches:
        await watch.resync()
    assert [(each.answered.is_set(), each.has_read, each.problem) for each in watches] == [
        (True, False, None),
        (True, True, None),
    ]


async def test_a_resync_makes_up_for_a_dead_watch_and_fails_liveness(api, clock):
    generations = []

    async def reconcile(spec, generation):
        generations.append(generation)

    def reconciler_for(owner, status, lost):
        return SimpleNamespace(reconcile=reconcile, interval=600, status=status)

    loops = Loops(DEPLOYMENTS, reconciler_for, Metrics())
    watch = Watch(api, WatchedKind(API_VERSION, KIND), None, loops, lambda: clock.now)
    watch.hear({"type": None, "object": put_resource(api)})
    edited = put_resource(api, generation=2)
    await watch.resync()
    await eventually(lambda: 2 in generations, "the edit to be reconciled")
    assert watch.problem is None
    clock.now += 100
    await watch.resync()
    assert "has stopped" in watch.problem
    api.is_down = True  # which a restart wouldn't mend
    assert not await watch.resync() and watch.problem is None
    api.is_down = False
    watch.hear({"type": "MODIFIED", "object": edited})
    await watch.resync()
    clock.now += 100
    assert watch.problem is None and len(loops.deployments()) == 1
    api.objects.clear()
    await watch.resync()
    assert loops.deployments() == []


class MemoryLock:
    def __init__(self, identity, records):
        self.name, self.namespace, self.identity, self.records, self.hangs = (
            "operator",
            "",
            identity,
            records,
            False,
        )

    async def get(self, *_):
        await asyncio.sleep(3600 if self.hangs else 0.1)
        return True, self.records[-1]

    async def update(self, name, namespace, record):
        self.records.append(record)
        return True


@pytest.mark.parametrize("hangs_after", [0.5, 3, 4.1, 60])
def test_a_lease_passes_on_only_after_its_holder_has_stopped(hangs_after):
    async def elect():
        records = [None]
        lock = MemoryLock("first", records)
        first, second = Lease(lock), Lease(MemoryLock("second", records))
        await first.acquire()
        keeping, waiting = asyncio.create_task(first.keep()), asyncio.create_task(second.acquire())
        await asyncio.sleep(hangs_after)
        assert not keeping.done()
        lock.hangs = True
        with pytest.raises(LeaseLostError):
            await keeping
        assert not waiting.done()
        await waiting
        assert records[-1].holder_identity == "second"

    run_virtually(elect())


@pytest.fixture
def backend(api, clock):
    put_resource(api)
    installation = Installation("cpu", "cuda", "control")
    cluster = Cluster(api, Mirror(), installation, lambda _: True, clock=lambda: clock.now)
    backend = KubeBackend(cluster, OWNER)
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
    assert api.get.await_count < len(backend.mirror.family(OWNER)) / 2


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
    assert (
        await message() == "0 of 1 engines are ready. newer: the cluster stopped it (Evicted): Low on memory."
    )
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


async def test_an_eviction_is_named_though_its_pod_succeeded_or_has_gone(api, clock, backend):
    told = {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "EvictionByEvictionAPI",
        "message": "drain",
    }
    backend.mirror.note("Pod", drained := api.put(pod("drained", clock.now, conditions=[told])))
    backend.mirror.forget("Pod", drained)
    backend.mirror.note("Pod", api.put(pod("full", clock.now, phase="Succeeded")))
    api.objects["/api/v1/namespaces/team/events"] = {
        "items": [{"reason": "Evicted", "message": "Its disk is full."}]
    }
    assert {each.member: each.cause for each in (await backend.workloads()).incidents} == {
        "drained": "the cluster stopped it (EvictionByEvictionAPI): drain",
        "full": "the cluster stopped it (Evicted): Its disk is full.",
    }
