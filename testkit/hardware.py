"""Names the machine that a figure came from."""

import contextlib
import mmap
import timeit

import torch

from setpoint_engine.model.memory.host import cpu_name, read_host_limits


def describe(threads=None):
    capability = torch.backends.cpu.get_cpu_capability()
    threads = threads or read_host_limits().threads
    return f"{cpu_name()}, {capability}, {threads} threads"


def read_bandwidth(threads):
    """Bytes a second that these threads can read: the best of several passes over a GiB of huge pages."""
    memory = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    values = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
    torch.set_num_threads(threads)
    # Torch's sum reads one stream in each thread, and its product with a vector reads several.
    passes = (values.sum, lambda: values.view(-1, 4096) @ values[:4096])
    return values.nbytes / min(min(timeit.repeat(each, number=1, repeat=7)) for each in passes)
