import os
from types import SimpleNamespace

import psutil
import pytest

from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.model.memory.host import HostLimits, read_host_limits
from setpoint_engine.model.memory.host_sizing import default_budget

GIB = 1 << 30
V1 = {
    "cpu/cpu.cfs_quota_us": 250000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2 * GIB,
}
V1_UNLIMITED = V1 | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 9223372036854771712}


@pytest.fixture
def limits_under(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def read(membership, files):
        cgroups = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
        for name, content in (cgroups | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return read_host_limits(tmp_path)

    return read


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 2 * GIB}, HostLimits(2, 2 * GIB)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, HostLimits(16, None)),
        ("0::/", {"cpu.max": "10000 100000"}, HostLimits(1, None)),
        ("0::/pod/box", {"pod/memory.max": GIB, "pod/box/memory.max": "max"}, HostLimits(16, GIB)),
        ("4:memory:/docker/x\n1:cpu,cpuacct:/docker/x", V1, HostLimits(2, 2 * GIB)),
        ("4:memory:/\n1:cpu,cpuacct:/", V1_UNLIMITED, HostLimits(16, None)),
    ],
)
def test_container_limits_win_over_the_hardware(limits_under, membership, files, expected):
    assert limits_under(membership, files) == expected


POD = "kubepods.slice/pod1.slice/box.scope"


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.weight": 1}, 1),  # no request
        ("0::/", {"cpu.weight": 20}, 1),  # 500m
        *(
            ("0::/", {"cpu.weight": w}, n) for w, n in {39: 1, 79: 2, 98: 2, 157: 4, 313: 8}.items()
        ),  # runc 1.2
        *(("0::/", {"cpu.weight": w}, n) for w, n in {174: 2, 170: 1, 303: 4, 532: 8}.items()),  # runc 1.3.2
        ("0::/", {"cpu.weight": 10000}, 16),
        ("0::/", {"cpu.weight": 79, "cpu.max": "600000 100000"}, 6),
        (f"0::/{POD}", {f"{POD}/cpu.weight": 100, "kubepods.slice/cpu.weight": 625}, 1),
        ("1:cpu,cpuacct:/kubepods/burstable/pod1/box", {"cpu/cpu.shares": 3072}, 3),
        ("1:cpu,cpuacct:/kubepods/burstable/pod1/box", {"cpu/cpu.shares": 1024}, 1),
        ("1:cpu,cpuacct:/kubepods/besteffort/pod1/box", {"cpu/cpu.shares": 2}, 1),
        # Nothing was asked for by `docker run`, on a plain host, or in a desktop's session.
        ("0::/", {"cpu.weight": 100}, 16),
        ("1:cpu,cpuacct:/docker/x", {"cpu/cpu.shares": 1024}, 16),
        ("1:cpu,cpuacct:/", {"cpu/cpu.shares": 1024}, 16),
        ("0::/user.slice/background.slice", {"user.slice/background.slice/cpu.weight": 30}, 16),
        ("1:cpu,cpuacct:/user.slice", {"cpu/user.slice/cpu.shares": 512}, 16),
    ],
)
def test_with_no_cpu_limit_threads_follow_a_containers_request(limits_under, membership, files, threads):
    assert limits_under(membership, files).threads == threads


def test_in_a_pod_the_default_weight_is_a_request_for_one_cpu(limits_under, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert limits_under("0::/", {"cpu.weight": 100}).threads == 1


@pytest.mark.parametrize(
    ("weights", "kv_kib", "free", "budget"),
    [
        (0.3, 1, 20, 4),  # a tiny model keeps room to tune in
        (0.8, 23, 3, 1.9),  # a laptop isn't filled
        (16, 128, 256, 56.5),  # 64 requests of 4,096 tokens
        (16, 128, 48, 32),  # half of what the model leaves
        (16, 128, 18, 19.4),  # at the least, one request fits
    ],
)
def test_with_no_limit_the_budget_suits_the_model_and_the_machine(weights, kv_kib, free, budget):
    plan = MemoryPlan(0, int(weights * 2**30), 0, 0, 16 * kv_kib << 10, 16)
    assert default_budget(plan, 8192, free << 30, None) / 2**30 == pytest.approx(budget, abs=0.05)
