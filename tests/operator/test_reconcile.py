"""One pass at a time, with a real engine and gateway behind a back end that the test controls."""

from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import keys_version
from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.reconcile import Reconciler
from setpoint_operator.control.workloads import Member, Workloads
from setpoint_operator.manifest import parse_spec
from setpoint_operator.status import Incident, Status
from setpoint_tuner.controller import follow_spec
from testkit.engines.gateways import gateway_for
from testkit.engines.serving import serving
from testkit.manifests import TENANT
from testkit.processes import ADMIN_TOKEN


class ScriptedBackend:
    def __init__(self, engine, gateway):
        self.engine, self.saved, self.events, self.disk_is_full = engine, [], [], False
        self.engines = [Member("engine", engine.url, True)]
        self.gateways = [Member("gateway", gateway.url, True)]
        self.ensured, self.found = [], {}

    async def ensure(self, spec, knobs, rollout):
        self.ensured.append(spec)

    async def ensure_keys(self, spec):
        pass

    async def ensure_extra(self, extra):
        pass

    async def record(self, event):
        self.events.append(event)

    async def workloads(self):
        return Workloads("http://chat", ADMIN_TOKEN, self.engines, self.gateways, **self.found)

    async def save(self, status):
        if self.disk_is_full:
            raise OSError("no space left")
        self.saved.append(status)


@pytest.fixture
async def backend(tiny_model, tmp_path):
    with serving(tiny_model) as engine:
        async with gateway_for(tmp_path, [engine.url]) as gateway:
            yield ScriptedBackend(engine, gateway)


@pytest.fixture
def reconcile(backend, session):
    times = iter(range(2_000_000_000, 3_000_000_000, 10))
    reconciler = Reconciler(backend, session, Status(), lambda: next(times))

    async def one_pass(**fields):
        await reconciler.reconcile(parse_spec({"model": "m", "slo": {"latency": "1s"}} | fields), 1)
        return reconciler.status

    return one_pass


def true_conditions(status):
    return [(c.type, c.reason) for c in status.conditions if c.status == "True" and c.type != "Tuning"]


async def test_a_steady_resource_is_written_once(backend, reconcile):
    for _ in range(3):
        status = await reconcile()
    assert (len(backend.saved), true_conditions(status), status.observed_generation) == (
        1,
        [("Ready", "Serving")],
        1,
    )
    assert status.condition("SLOMet").status == "Unknown"


async def test_status_follows_scaling_and_failure(backend, reconcile):
    (engine,) = backend.engines
    assert true_conditions(await reconcile(replicas=2)) == [("Reconciling", "Progressing")]
    backend.engines = [engine, Member("second", None, False, problem="no such model")]
    status = await reconcile(replicas=2)
    assert (true_conditions(status), status.ready_replicas) == ([("Stalled", "WorkloadFailing")], 1)
    assert status.condition("Ready").message == "second: no such model"
    assert [event[:3] for event in backend.events] == [("WorkloadFailing", "second: no such model", True)]
    backend.engines = [replace(engine, is_current=False)]
    assert true_conditions(await reconcile()) == [("Reconciling", "Progressing")]
    backend.engines = [engine]
    assert true_conditions(await reconcile()) == [("Ready", "Serving")]


async def test_a_surge_with_no_room_is_named_when_no_old_engine_may_stop(backend, reconcile):
    surge = Member("new", None, False, problem="no GPU", lacks_room=True)
    backend.engines = [replace(backend.engines[0], is_current=False), surge]
    for unavailable, reason in ((0, "NoRoomToSurge"), ("25%", "NoRoomToSurge"), (1, "WorkloadFailing")):
        status = await reconcile(rollout={"maxUnavailable": unavailable})
        assert true_conditions(status) == [("Stalled", reason)]


async def test_engines_are_still_counted_while_a_child_is_refused(backend, reconcile):
    assert (await reconcile()).ready_replicas == 1
    backend.ensure, backend.engines = AsyncMock(side_effect=StalledError("ChildRefused", "no")), []
    status = await reconcile()
    assert (true_conditions(status), status.ready_replicas) == ([("Stalled", "ChildRefused")], 0)


async def test_a_pod_that_is_only_starting_waits_for_the_next_write(backend, session):
    reconciler = Reconciler(backend, session, Status(), measurement_seconds=600)
    for backend.engines in ([], [Member("new", None, False)], [Member("new", None, False, problem="OOM")]):
        await reconciler.reconcile(parse_spec({"model": "m"}), 1)
    assert [true_conditions(status)[0][0] for status in backend.saved] == ["Reconciling", "Stalled"]


async def test_leaving_apply_warns_once_of_knobs_that_were_not_saved(backend, session):
    spec = parse_spec({"model": "m", "slo": {"latency": "1s"}})
    tuned = follow_spec(None, spec.policy(), 0).model_copy(update={"knobs": Knobs(7)})
    reconciler = Reconciler(backend, session, Status(tuning=tuned))
    for mode in ("Apply", "Recommend", "Recommend", "Disabled"):
        await reconciler.reconcile(parse_spec(spec.model_dump() | {"tuning": {"mode": mode}}), 1)
    (event,) = backend.events
    assert event.reason == "KnobsDropped" and event.is_warning and "maxNumSeqs=7" in event.message


async def test_knobs_change_only_once_they_are_saved(backend, reconcile):
    backend.disk_is_full = True
    with pytest.raises(OSError, match="no space"):
        await reconcile(engine={"maxNumSeqs": 3})
    assert backend.engine.knobs()["maxNumSeqs"] == 64
    backend.disk_is_full = False
    await reconcile(engine={"maxNumSeqs": 3})
    assert backend.engine.knobs()["maxNumSeqs"] == 3


async def test_knobs_that_the_engine_refuses_stall_until_they_are_fixed(reconcile):
    for share, expected in ((0.001, ("Stalled", "KnobsRefused")), (0.8, ("Ready", "Serving"))):
        for _ in range(2):
            status = await reconcile(engine={"gpuMemoryUtilization": share})
        assert true_conditions(status) == [expected]


async def test_knobs_that_only_an_outgoing_engine_refuses_are_no_stall(backend, reconcile):
    backend.engines = [replace(backend.engines[0], is_current=False), Member("new", None, False)]
    for _ in range(2):
        status = await reconcile(engine={"maxNumSeqs": 2000, "capacity": {"maxNumSeqs": 2000}})
    assert true_conditions(status) == [("Reconciling", "Progressing")]


async def test_among_many_only_a_quiet_deployment_is_checked_less_often(backend, session):
    reconciler, intervals = Reconciler(backend, session, Status(), deployments=lambda: 200), []
    for fields in ({"replicas": 2}, {}, {"autoscaling": {"maxReplicas": 2}}):
        await reconciler.reconcile(parse_spec({"model": "m"} | fields), 1)
        intervals.append(reconciler.interval)
    assert intervals == [2, 6, 2]


@pytest.mark.parametrize(("lost", "waits"), [("status.tuning.phase", False), ("status.rollout", True)])
async def test_a_loss_of_status_is_told_and_with_no_revision_to_go_by_nothing_rolls(
    backend, session, lost, waits
):
    spec = parse_spec({"model": "m"})
    await Reconciler(backend, session, Status(), lost=[lost]).reconcile(spec, 1)
    restarted = Reconciler(backend, session, backend.saved[-1])
    for generation, live in enumerate([{}, {"suspend": True}, {"replicas": 2}], 1):
        await restarted.reconcile(parse_spec({"model": "m"} | live), generation)
    event = backend.events[0]
    assert (event.reason, lost in event.message, not backend.ensured) == ("StatusUnreadable", True, waits)
    await restarted.reconcile(parse_spec({"model": "m", "pricePerHour": 1}), 4)
    assert true_conditions(restarted.status) == [("Ready", "Serving")]


async def test_restarts_are_counted_and_told_once_and_their_causes_outlast_their_pods(backend, reconcile):
    crashes = [
        Incident(time=n + 1, member="engine", reason="EngineRestarted", cause=f"crash {n}") for n in range(12)
    ]
    for count in range(len(crashes) + 1):
        backend.found = {"incidents": crashes[:count]}
        await reconcile()
        await reconcile()
    backend.found = {}
    status = await reconcile()
    assert (status.engine_restarts, status.incidents) == (12, crashes[2:])
    assert [each.message for each in backend.events] == [f"engine: crash {n}" for n in range(12)]


@pytest.mark.parametrize("suspend", [False, True])
async def test_status_says_when_every_gateway_has_the_keys(backend, reconcile, suspend):
    reasons = []
    for digests in (["yet to come"], []):
        backend.found = {"keys": keys_version(digests)}
        reasons.append((await reconcile(tenants=[TENANT], suspend=suspend)).condition("TenantsReady").reason)
    assert reasons == ["Propagating", "KeysLoaded"]
