"""What this process may use of the machine: container limits first, the hardware second."""

import ctypes
import math
import os
import platform
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_SHARES_PER_CPU = 1024
_MOST_SHARES = 1 << 18


@dataclass(frozen=True)
class HostLimits:
    threads: int
    memory_bytes: int | None  # None when no container limits it


def read_host_limits(root: Path = Path("/")) -> HostLimits:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(visible, psutil.cpu_count(logical=False) or visible)
    cpus = min(_limits(root, "cpu", _cpu_quota), default=None) or _requested_cpus(root) or cores
    memory = min(_limits(root, "memory", _memory_limit), default=math.inf)
    # Rounded down: a thread beyond the quota gets the whole step throttled.
    threads = max(1, min(cores, int(cpus)))
    return HostLimits(threads, int(memory) if memory < psutil.virtual_memory().total else None)


def cpu_name() -> str:
    cpus = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    return name[1] if name else platform.machine()


def resident_bytes(pid: int | None = None) -> int:
    return int(psutil.Process(pid).memory_info().rss)


def return_freed_memory() -> None:
    """glibc keeps freed heap for itself, where it would count against the memory share."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _own_groups(root: Path, controller: str) -> Iterator[tuple[Path, Path]]:
    """Where each hierarchy, v1 or v2, is mounted, and our cgroup's path in it."""
    mount, membership = root / "sys/fs/cgroup", root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            yield mount / controller if controllers else mount, Path(group.lstrip("/"))


def _limits(root: Path, controller: str, read: Callable[[Path], float]) -> Iterator[float]:
    """The limit of our own cgroup and of each above it."""
    folders = [root / "sys/fs/cgroup", root / "sys/fs/cgroup" / controller]
    for mount, group in _own_groups(root, controller):
        folders += [mount / ancestor for ancestor in (group, *group.parents)]
    for folder in folders:
        try:
            if (limit := read(folder)) > 0:
                yield limit
        except (OSError, ValueError):  # no such file, or "max"
            continue


def _cpu_quota(folder: Path) -> float:
    if (folder / "cpu.max").exists():
        quota, period = (folder / "cpu.max").read_text().split()
    else:
        quota, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
    return int(quota) / int(period)


def _requested_cpus(root: Path) -> float | None:
    """A container's CPU request, which reaches it only as its cgroup's shares (v1) or weight (v2)."""
    for mount, group in _own_groups(root, "cpu"):
        folder = mount / group if (mount / group).is_dir() else mount
        in_kubepods = "kubepods" in str(group)
        if folder != mount and not in_kubepods:  # a slice of systemd's, whose weight is only a priority
            continue
        for name, default in (("cpu.shares", _SHARES_PER_CPU), ("cpu.weight", 100)):
            if not (folder / name).is_file():
                continue
            value = int((folder / name).read_text())
            # The kernel's default is also what a request for one CPU becomes.
            if value != default or in_kubepods or "KUBERNETES_SERVICE_HOST" in os.environ:
                return (value if name == "cpu.shares" else _shares_of(value)) / _SHARES_PER_CPU
    return None


def _shares_of(weight: int) -> int:
    """A runtime may have used either of two conversions, so the roundest request that fits one is taken."""
    for step in (1000, 500, 100):
        for millicores in range(step, 1000 * _MOST_SHARES // _SHARES_PER_CPU, step):
            shares = millicores * _SHARES_PER_CPU // 1000
            if weight in (_linear_weight(shares), _quadratic_weight(shares)):
                return shares
    return 2 + bisect_left(range(2, _MOST_SHARES), weight, key=_quadratic_weight)  # the smaller reading


def _linear_weight(shares: int) -> int:
    """As runc converted before 1.3.2."""
    return 1 + (shares - 2) * 9999 // (_MOST_SHARES - 2)


def _quadratic_weight(shares: int) -> int:
    bits = math.log2(shares)
    return math.ceil(math.pow(10, (bits * bits + 125 * bits) / 612 - 7 / 34))


def _memory_limit(folder: Path) -> float:
    v2 = folder / "memory.max"
    return int((v2 if v2.exists() else folder / "memory.limit_in_bytes").read_text())
