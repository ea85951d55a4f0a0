import os
from types import SimpleNamespace

import psutil
import pytest

from setpoint_engine.model.host import HostLimits, read_host_limits

GIB = 1 << 30
V1 = {
    "cpu/cpu.cfs_quota_us": 250000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2 * GIB,
}
V1_UNLIMITED = V1 | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 9223372036854771712}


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
def test_container_limits_win_over_the_hardware(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    for name, content in (
        {f"sys/fs/cgroup/{n}": c for n, c in files.items()} | {"proc/self/cgroup": membership}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert read_host_limits(tmp_path) == expected
