"""kopf's watches on a real API server, while a CRD goes and comes back."""

import asyncio
import signal
from contextlib import asynccontextmanager

import pytest

from setpoint_operator.kube.client import watches
from setpoint_operator.kube.client.api import connect
from setpoint_operator.kube.client.tasks import cancel
from setpoint_operator.kube.client.watches import Watch, WatchedKind, keep_watching
from setpoint_operator.kube.sync.mirror import Mirror
from testkit.cluster.control_plane import control_plane
from testkit.cluster.custom_kinds import definition
from testkit.processes import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("watches")]

MAPS, WIDGETS = WatchedKind("v1", "ConfigMap"), WatchedKind("example.com/v1", "Widget", is_optional=True)
CRD = definition("example.com", "Widget", {"type": "object"})


class Names(Mirror):
    def __init__(self):
        super().__init__()
        self.heard = set()

    def note(self, kind, obj):
        self.heard.add(obj["metadata"]["name"])


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("watches")) as plane, pytest.MonkeyPatch.context() as patch:
        for package in ("kubernetes", "kubernetes.aio"):
            patch.setattr(f"{package}.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", str(plane.kubeconfig))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield plane


async def install_crd(plane):
    await asyncio.to_thread(plane.kubectl, "apply", "-f", "-", stdin=CRD)
    await eventually(lambda: "widgets" in plane.kubectl("api-resources", check=False).stdout, "its discovery")


async def is_followed(plane, names, kind, name):
    """Nothing lists meanwhile, so only a watch can tell of it."""
    made = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": name}}
    spec = {"spec": {}} if kind is WIDGETS else {}
    await asyncio.to_thread(plane.kubectl, "create", "-n", "default", "-f", "-", stdin=made | spec)
    return await eventually(lambda: name in names.heard, f"{name} to be heard of")


def watched():
    names = (task.get_name() for task in asyncio.all_tasks())
    return sorted(name.split()[2].partition(".")[0] for name in names if name.startswith("watcher for"))


@asynccontextmanager
async def watching(plane, name):
    await install_crd(plane)
    async with connect() as api:
        names, stop = Names(), asyncio.Event()
        both = [Watch(api, kind, "default", names) for kind in (MAPS, WIDGETS)]
        await asyncio.gather(*map(Watch.resync, both))
        task = asyncio.create_task(keep_watching(both, ["default"], stop))
        try:
            assert await is_followed(plane, names, WIDGETS, name)
            yield names, both[1], stop
        finally:
            await cancel([task])


async def delete_crd(plane, caplog):
    await asyncio.to_thread(plane.kubectl, "delete", "crd", CRD["metadata"]["name"])
    await eventually(lambda: "will start again" in caplog.text, "kopf to fail")


async def test_other_kinds_are_still_followed_when_a_crd_is_deleted(plane, caplog):
    async with watching(plane, "first") as (names, widgets, _):
        await delete_crd(plane, caplog)
        await eventually(lambda: not widgets.is_served, "a list to find it gone")
        assert await is_followed(plane, names, MAPS, "after")
        assert watched() == ["configmaps"]

        await install_crd(plane)
        await widgets.resync()
        assert await is_followed(plane, names, WIDGETS, "back")
        assert watched() == ["configmaps", "widgets"]
    assert watched() == []


async def test_a_signal_is_heard_while_kopf_is_down(plane, caplog, monkeypatch):
    monkeypatch.setattr(watches, "_RETRY_SECONDS", 3600)
    async with watching(plane, "second") as (_, _, stop):
        await delete_crd(plane, caplog)
        signal.raise_signal(signal.SIGTERM)
        assert await eventually(stop.is_set, "the signal")
