"""What this process may use of the machine: container limits first, the hardware second."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class HostLimits:
    threads: int
    memory_bytes: int | None  # None when no container limits it


def read_host_limits(root: Path = Path("/")) -> HostLimits:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(visible, psutil.cpu_count(logical=False) or visible)
    cpus = min(_limits(root, "cpu", _cpu_quota), default=cores)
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


def _limits(root: Path, controller: str, read: Callable[[Path], float]) -> Iterator[float]:
    """The limit of our own cgroup and of each above it, in v1 and v2."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            base, path = mount / controller if controllers else mount, Path(group.lstrip("/"))
            folders += [base / ancestor for ancestor in (path, *path.parents)]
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


def _memory_limit(folder: Path) -> float:
    v2 = folder / "memory.max"
    return int((v2 if v2.exists() else folder / "memory.limit_in_bytes").read_text())
