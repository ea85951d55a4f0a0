"""Names the machine that a figure came from."""

import platform
import re
from pathlib import Path

import torch

from setpoint_engine.model.host import read_host_limits


def describe():
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name[1] if name else platform.processor()}, {capability}, {read_host_limits().threads} threads"
